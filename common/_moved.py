"""Import paths of earlier releases, forwarded to where their code lives now."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# A module that moved whole stays one module under both names. One that was divided lists where each name went.
MOVED: dict[str, str | dict[str, str]] = {
    "batches": "data.batches",
    "clustering": "recipes.av.clustering",
    "dry_run": "run._dry_run",
    "folder": "run._folder",
    "media.distortions": "recipes.contrast.distortions",
    "media.generated": "recipes.av.generated",
    "media.hdr": "media._hdr",
    "media.manifests": "data._manifests",
    "media.mel": "recipes.av.mel",
    "media.samples": "data.samples",
    "media.shards": "data._shards",
    "media.sources": "data.sources",
    "media.splits": "data.splits",
    "outputs": "run.outputs",
    "parameters": "run.parameters",
    "probes": "vision.probes",
    "recipes.moe.position_bias": "vision.position_bias",
    "report.charts": "report._charts",
    "report.mistakes": {
        "confusion": "vision.figures",
        "ratings": "recipes.contrast.figures",
        "transcripts": "speech.figures",
    },
    "report.page": "report._page",
    "report.pictures": {
        "contact_sheets": "recipes.av.figures",
        "examples": "vision.figures",
        "feature_maps": "recipes.distill.figures",
        "neighbours": "vision.figures",
        "pairs": "recipes.contrast.figures",
        "routing": "recipes.moe.figures",
    },
    "reuse": "data._reuse",
    "speed": "run.speed",
    "stopping": "run._stopping",
    "updates": "run._updates",
    "upload": "run._upload",
    "vision.grouped": "recipes.moe.grouped",
    "vision.halves": "recipes.contrast.halves",
    "vision.hub": "hub",
    "vision.quality": "recipes.contrast.quality",
    "vision.transformers_vit": "vision._transformers_vit",
}


def forward_old_paths(package: str) -> None:
    """`package` is `common` beside a script, and `plainloop.common` when it is imported from the wheel."""
    sys.meta_path.insert(0, _Forwarder(package))


class _Forwarder:
    """Both the finder and the loader that Python's import system asks for."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._targets = {f"{package}.{old}": new for old, new in MOVED.items()}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._targets else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        target = self._targets[module.__name__]
        if isinstance(target, str):
            sys.modules[module.__name__] = self._import(target)
            return

        def look_up(name: str) -> object:  # on first use, so that no recipe loads another's libraries
            if name not in target:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(self._import(target[name]), name)

        vars(module).update(__getattr__=look_up, __all__=list(target))

    def _import(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self._package}.{name}")
