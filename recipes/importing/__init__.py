"""`plainloop import`: tell which kind a published checkpoint is, and write it as a finished run.

files.py reads the checkpoint, and papers.py converts each kind.
"""

import re
import tempfile
from pathlib import Path

import yaml
from torch import Tensor

from common.errors import UsageError, exit_on_error, for_shell, quoted, some
from common.exports import begin_export, replace_export, write_model, write_part
from common.files import write_text
from common.logs import say
from common.run.folder import write_results
from common.state import whole_copy
from recipes.importing import papers
from recipes.importing.files import Stored, read_checkpoint
from recipes.importing.papers import Imported


def main(file: str, folder: str, kind: str | None) -> None:
    """`kind` is what --as says: one of the kinds below, or a timm model's name."""
    with exit_on_error():
        run = Path(folder).expanduser()
        if run.exists() and (not run.is_dir() or any(run.iterdir())):
            raise UsageError(f"{run} exists and is not an empty folder. Choose another.")
        known = _known_kind(kind) if kind else None
        stored = read_checkpoint(Path(file).expanduser())
        if kind and not known:
            imported = papers.plain_state_dict(stored, kind)
        else:
            imported = _convert(stored, _settle_kind(stored, known))
        _write_run(run, imported, stored.path.name)


# Telling the kind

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


_CONVERTERS = {
    "unic": papers.unic,
    "dune": papers.dune,
    "moco": papers.moco,
    "mocov3": papers.moco_v3,
    "swin-moe": papers.swin_moe,
    "selavi": papers.selavi,
}


def _convert(stored: Stored, kind: str) -> Imported:
    try:
        return _CONVERTERS[kind](stored) if kind in _CONVERTERS else papers.pycontrast(stored, kind)
    except (IndexError, RuntimeError, ValueError) as error:  # a tensor of the right name, and of another rank or size
        raise stored.incomplete(f"its shapes do not fit {kind} ({error})") from None


# Writing the run


def _write_run(folder: Path, imported: Imported, file: str) -> None:
    """It is made beside `folder` and then moved there, so that a failure leaves nothing behind."""
    source = imported.source
    file = re.sub(r"[^\w.+-]", "_", file)
    origin = {"name": source.name, "repository": source.repository, "licence": source.licence, "file": file}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".plainloop-import-", dir=folder.parent) as scratch:
            run = Path(scratch, "run")
            run.mkdir()
            model = begin_export(run / "model")
            write_model(model, imported.config | {"plainloop_source": origin}, _apart(imported.weights))
            for name, tensors in imported.extras.items():
                write_part(model / name, _apart(tensors))
            write_text(model / "README.md", _card(imported, file))
            replace_export(run / "model")
            write_text(run / "config.yaml", yaml.safe_dump(imported.settings, sort_keys=False))
            position = {"finished": True, "step": 0, "total_steps": 0, "initial": {}, "baselines": {}, "final": {}}
            write_results(run, position | {"imported": origin})
            folder.mkdir(exist_ok=True)
            for part in sorted(run.iterdir(), key=lambda part: part.name == "config.yaml"):  # which --predict needs
                part.rename(folder / part.name)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror}. Choose another folder.") from None
    say(f"imported {source.name} into {folder}: {imported.what}")
    say(f"licence: {source.licence}")
    if imported.note:
        say(f"note: {imported.note}")
    say(f"use it with: plainloop run {imported.recipe} --output_dir {for_shell(folder)} --predict SOURCE")


def _apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A file may hold views and tied weights, which safetensors does not take."""
    return {name: whole_copy(x) for name, x in tensors.items()}


def _card(imported: Imported, file: str) -> str:
    source = imported.source
    library = "timm" if imported.recipe in ("distill", "contrast", "finetune") else "plainloop"
    header = {"library_name": library, "license": source.licence_tag, "tags": ["plainloop"]}
    origin = f"https://github.com/{source.repository}" if source.repository else "not stated"
    note = re.sub(r"[\\`*\[\]<>&~$]", r"\\\g<0>", imported.note)  # it may quote the file's own names
    return (
        f"---\n{yaml.safe_dump(header)}---\n# {source.name}\n\n{imported.what}. {note}\n\n"
        f"plainloop converted these weights from `{file}`, and did not train them.\n\n"
        f"## Source and licence\n\n- Source: {origin}\n- Licence: {source.licence}\n\n"
        "Read the source's terms before you use or share this model, or one that is trained from it.\n\n"
        f"## Use\n\n```sh\nplainloop run {imported.recipe} --output_dir RUN --predict SOURCE\n```\n"
    )
