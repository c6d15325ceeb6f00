"""Writing an imported model as a finished run."""

import re
import shlex
import tempfile
from pathlib import Path

import yaml
from torch import Tensor

from ..._exports import write_export, write_part
from ..._tensors import whole_copy
from ...errors import UsageError
from ...files import write_text
from ...logs import say
from ...run._folder import write_results
from ._imported import Imported


def check_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder. Choose another.")


def write_run(folder: Path, imported: Imported, file: str) -> None:
    source, file = imported.source, re.sub(r"[^\w.+-]", "_", file)
    origin = {"name": source.name, "repository": source.repository, "licence": source.licence, "file": file}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".plainloop-import-", dir=folder.parent) as scratch:
            run = Path(scratch, "run")
            run.mkdir()
            write_export(run / "model", imported.config | {"plainloop_source": origin}, _apart(imported.weights))
            for name, tensors in imported.extras.items():
                write_part(run / "model" / name, _apart(tensors))
            write_text(run / "model/README.md", _card(imported, file))
            write_text(run / "config.yaml", yaml.safe_dump(imported.settings, sort_keys=False))
            position = {"finished": True, "step": 0, "total_steps": 0, "initial": {}, "baselines": {}, "final": {}}
            write_results(run, position | {"imported": origin})
            folder.mkdir(exist_ok=True)
            for part in run.iterdir():
                part.rename(folder / part.name)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror}. Choose another folder.") from None
    say(f"imported {source.name} into {folder}: {imported.what}")
    say(f"licence: {source.licence}")
    if imported.note:
        say(f"note: {imported.note}")
    say(f"use it with: plainloop run {imported.recipe} --output_dir {shlex.quote(str(folder))} --predict SOURCE")


def _apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A file may hold views and tied weights, which safetensors does not take."""
    return {name: whole_copy(x) for name, x in tensors.items()}


def _card(imported: Imported, file: str) -> str:
    source, stock = imported.source, imported.recipe in ("distill", "contrast", "finetune")
    header = {"library_name": "timm" if stock else "plainloop", "license": source.licence_tag, "tags": ["plainloop"]}
    origin = f"https://github.com/{source.repository}" if source.repository else "not stated"
    note = re.sub(r"[\\`*\[\]<>&~$]", r"\\\g<0>", imported.note)  # it may quote the file's own names
    return (
        f"---\n{yaml.safe_dump(header)}---\n# {source.name}\n\n{imported.what}. {note}\n\n"
        f"plainloop converted these weights from `{file}`, and did not train them.\n\n"
        f"## Source and licence\n\n- Source: {origin}\n- Licence: {source.licence}\n\n"
        "Read the source's terms before you use or share this model, or one that is trained from it.\n\n"
        f"## Use\n\n```sh\nplainloop run {imported.recipe} --output_dir RUN --predict SOURCE\n```\n"
    )
