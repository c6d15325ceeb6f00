"""`plainloop import`: a published checkpoint as a run folder."""

from pathlib import Path

from ..._messages import quoted, some
from ...errors import UsageError, exit_on_error
from ._contrastive import moco, moco_v3, pycontrast
from ._distilled import dune, unic
from ._files import Stored, read_checkpoint
from ._imported import Imported
from ._plain import plain_state_dict
from ._run_folder import check_folder, write_run
from ._selavi import selavi
from ._swin import swin_moe

# Each kind, and the start of a tensor's name that only its family has.
_KINDS = {
    "unic": "encoder.blocks.",
    "dune": "encoder.register_tokens",
    "pycontrast": "encoder.layer1.",
    "reiqa-quality": "encoder.layer1.",
    "reiqa-content": "encoder.layer1.",
    "moco": "encoder_q.",
    "mocov3": "base_encoder.",
    "swin-moe": "layers.0.blocks.0.attn.cpb_mlp.",
    "selavi": "video_network.",
}


def main(file: str, folder: str, kind: str | None) -> None:
    with exit_on_error():
        import_checkpoint(Path(file).expanduser(), Path(folder).expanduser(), kind)


def import_checkpoint(file: Path, folder: Path, kind: str | None = None) -> None:
    check_folder(folder)
    known = _known_kind(kind) if kind else None
    stored = read_checkpoint(file)
    if kind and not known:
        write_run(folder, plain_state_dict(stored, kind), stored.path.name)
    else:
        write_run(folder, _convert(stored, _settle_kind(stored, known)), stored.path.name)


def _known_kind(word: str) -> str | None:
    """None for a timm model's name."""
    import timm

    spellings = {kind.replace("-", ""): kind for kind in _KINDS} | {"mocov1": "moco", "mocov2": "moco"}
    kind = spellings.get(word.lower().replace("-", "").replace("_", ""))
    if not kind and not timm.is_model(word):
        raise UsageError(f"--as {quoted(word)} is unknown. Give a timm model's name, or one of {', '.join(_KINDS)}.")
    return kind


def _settle_kind(stored: Stored, wanted: str | None) -> str:
    fitting = [kind for kind, mark in _KINDS.items() if stored.has(mark)]
    if "dune" in fitting and "unic" in fitting:
        fitting.remove("unic")
    if stored.has("layers.0.blocks.0.attn.logit_scale"):  # Swin v2, which timm opens
        fitting = []
    if stored.has("encoder1.conv1."):
        raise UsageError(
            f"{stored.path} is PyContrast's CMC, whose two networks have wider stems than any timm ResNet can hold. "
            "Import one of its RGB models."
        )
    if wanted and wanted not in fitting:
        looks = f"It looks like {' or '.join(fitting)}" if fitting else f"It holds {stored.describe()}"
        raise UsageError(f"{stored.path} is no {wanted} checkpoint. {looks}. Check --as.")
    if wanted:
        return wanted
    if not fitting:
        raise UsageError(
            f"{stored.path} has no layout that plainloop knows. It holds {stored.describe()}. "
            "If that is a plain state dict, name its timm model: --as resnet50."
        )
    # Re-IQA's files are laid out as PyContrast's MoCo v2: an MLP head, and no jigsaw. Any head may be stripped.
    if stored.has("head_jig.") or (stored.has("head.0.") and not stored.has("head.2.")):
        return fitting[0]
    if len(fitting) > 1:
        raise UsageError(
            f"{stored.path} could be any of {some(fitting)}, which have one layout but not the same pixel statistics. "
            "Say which with --as."
        )
    return fitting[0]


def _convert(stored: Stored, kind: str) -> Imported:
    converters = {"unic": unic, "dune": dune, "moco": moco, "mocov3": moco_v3, "swin-moe": swin_moe, "selavi": selavi}
    try:
        return converters[kind](stored) if kind in converters else pycontrast(stored, kind)
    except (IndexError, RuntimeError, ValueError) as error:  # a tensor of the right name, and of another rank or size
        raise stored.incomplete(f"its shapes do not fit {kind} ({error})") from None
