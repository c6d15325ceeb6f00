"""What a model's name refers to: a timm architecture, a Hub id or a folder. No weights are downloaded to find out."""

import difflib
import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from common.errors import UsageError, raise_if_out_of_memory
from common.exports import WEIGHTS, check_version, export_folder, is_model_folder
from common.files import could_be_hub_id

NEEDS_PLAINLOOP = "needs_plainloop_"  # before the architecture of an export whose layers timm cannot build
_ADAPTER = "adapter_config.json"  # peft's
_WEIGHTS = (".pth", ".pt", ".bin", ".ckpt", ".safetensors")


def model_config(name: str) -> dict[str, Any]:
    """The config.json of a folder or Hub id. For a name in timm's registry, just its architecture."""
    if os.path.isfile(os.path.join(name, _ADAPTER)):
        raise _is_an_adapter(name, Path(name, _ADAPTER))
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
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        raise _no_config(name) from None
    if config.get("quantization_config") or _has_quantised_weights(path.with_name(WEIGHTS)):
        raise UsageError(f"{name} is quantised, and would load wrongly. Give the model that it was made from.")
    return config


def _has_quantised_weights(file: Path) -> bool:
    """The libraries would turn each into a float, without its scale."""
    with suppress(OSError, SafetensorError), safe_open(file, "pt") as weights:  # loading it will say what is wrong
        kinds = {weights.get_slice(name).get_dtype() for name in weights.keys() if name.endswith("weight")}  # noqa: SIM118
        return any(kind.startswith(("I8", "U8", "F8", "F4")) for kind in kinds)
    return False


def _is_an_adapter(name: str, file: Path) -> UsageError:
    base = "another model"
    with suppress(OSError, ValueError, AttributeError):
        base = json.loads(file.read_bytes()).get("base_model_name_or_path") or base
    return UsageError(
        f"{name} is a LoRA adapter for {base}. Merge it into that with peft, as in PeftModel.from_pretrained(base, "
        "adapter).merge_and_unload().save_pretrained(folder). Save the base's processor there too, and give that."
    )


def timm_twin(name: str, config: Mapping[str, Any]) -> str:
    """Advice on which of timm's models to give in place of that transformers model, by the words that they share."""
    import timm

    def words(text: str) -> set[str]:
        return set(
            re.findall(r"dinov\d|[a-z]+|\d+", text.lower().replace("registers", "reg").replace("siglip2", "siglip v2"))
        )

    kind = str(config.get("model_type", ""))
    width = config.get("vision_config", config).get("hidden_size")
    size = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1536: "giant"}.get(width, "")
    wanted = words(f"{Path(name).name} {kind} {size} {'naflexvit' if kind.startswith('siglip2') else ''}")
    family = re.sub(r"(?<=siglip)2", "", kind.partition("_")[0])
    twins = [twin for twin in timm.list_pretrained() if family and family in twin]
    if not twins:
        return "Choose one of timm's models."
    return f"Use its twin in timm, such as timm/{max(twins, key=lambda twin: (len(words(twin) & wanted), -len(twin)))}"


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
    from huggingface_hub import constants, errors, hf_hub_download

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
        if cause.endswith("EntryNotFoundError"):
            with suppress(OSError, errors.HfHubHTTPError):
                raise _is_an_adapter(name, Path(hf_hub_download(name, _ADAPTER))) from None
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
