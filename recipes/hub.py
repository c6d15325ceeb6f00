"""What a model's name refers to: a timm architecture, a Hub id or a folder. No weights are downloaded to find out."""

import difflib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common.errors import UsageError, raise_if_out_of_memory
from common.exports import check_version, export_folder, is_model_folder
from common.files import could_be_hub_id

NEEDS_PLAINLOOP = "needs_plainloop_"  # before the architecture of an export whose layers timm cannot build
_WEIGHTS = (".pth", ".pt", ".bin", ".ckpt", ".safetensors")


def model_config(name: str) -> dict[str, Any]:
    """The config.json of a folder or Hub id. For a name in timm's registry, just its architecture."""
    if is_model_folder(name):
        path = export_folder(name) / "config.json"
        check_version(path.parent)
    elif ("/" in name or name.lower().endswith(_WEIGHTS)) and (os.path.isfile(name) or not could_be_hub_id(name)):
        raise _no_folder(name)
    elif "/" in name:
        path = _download_config(name)
    else:
        return {"architecture": _timm_architecture(name)}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        raise _no_config(name) from None


def is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config and config.get("model_type", "timm_wrapper") == "timm_wrapper"


def architecture(config: Mapping[str, Any]) -> str:
    return config["architecture"].removeprefix(NEEDS_PLAINLOOP)


def timm_name(name: str) -> str:
    if is_model_folder(name):
        return f"local-dir:{export_folder(name)}"
    return f"hf-hub:{name}" if "/" in name else name


def check_model_names(*names: str) -> None:
    """Fail on a mistyped name now, rather than after the models before it have been downloaded."""
    for name in names:
        model_config(name)


def _timm_architecture(name: str) -> str:
    import timm

    if timm.is_model(name):
        return name.split(".")[0]
    if os.path.isdir(name):
        raise _no_config(name)
    close = difflib.get_close_matches(name, timm.list_models(), n=1)
    hint = f"Did you mean {close[0]}?" if close else "Hub ids look like owner/name."
    raise UsageError(f"{name} is neither a folder nor a timm model. {hint}")


def _download_config(name: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        raise_if_out_of_memory(error)
        if name.lower().endswith(_WEIGHTS):
            raise _no_folder(name) from None
        if constants.HF_HUB_OFFLINE:
            raise UsageError(
                f"{name} is neither a folder nor in the cache, and HF_HUB_OFFLINE is set. "
                "Run the same command once with --dry_run where the Hub is in reach."
            ) from None
        cause = type(error).__name__
        if cause == "GatedRepoError":
            remedy = "Accept its terms on the Hub, and run `hf auth login`."
        else:
            remedy = "Check the path or, for a Hub id, the name, the connection and your access to it."
        raise UsageError(f"{name} is not a folder, and the Hub did not serve it ({cause}). {remedy}") from None


def _no_config(name: str) -> UsageError:
    return UsageError(f"{name} has no readable config.json. Give a folder saved by transformers or timm.")


def _no_folder(name: str) -> UsageError:
    """The file is never opened: unpickling it could run code."""
    if os.path.isfile(name) and Path(name).with_name("config.json").is_file():
        return UsageError(f"{name} is a file. Give the folder that transformers or timm saved: see docs/distill.md.")
    if name.lower().endswith(_WEIGHTS):
        return UsageError(
            f"{name} names a weights file, which does not say what model it fits. "
            "Turn it into a folder with `plainloop import`, and give that: docs/import.md shows how."
        )
    return UsageError(f"{name} is not a folder. Check the path: it must lead to a model saved by transformers or timm.")
