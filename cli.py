"""The `plainloop` command, for an installed package.

    plainloop run [LAUNCHER OPTIONS] RECIPE [FLAGS]    `accelerate launch` with your configuration
    plainloop copy RECIPE DIR                          the script, common/ and its configs, ready to edit
    plainloop import FILE DIR [--as KIND]              a published checkpoint, as the run folder DIR
    plainloop compare RUN...                           the settings that differ between runs, and their scores

With `run`, `--config NAME` may name a packaged config, and so may the launcher's `--config_file NAME`.
KIND is needed where the file does not tell: pycontrast, reiqa-quality, reiqa-content, or a timm model's name.
"""

# This never imports `common` by that name, which may belong to another package here. A script that is run by
# its path finds its own sibling first.
import argparse
import importlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

_HOME = Path(__file__).resolve().parent
_RECIPES = ("distill", "contrast", "moe", "av", "asr", "finetune")


def main(argv: Sequence[str] | None = None) -> None:
    command, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "help") or words in (["-h"], ["--help"]):
        listed = (f"  {name:12}{' '.join(_configs(name))}" for name in (*_RECIPES, "accelerate"))
        print(__doc__, "Recipes and their configs, then the launcher's:", *listed, sep="\n")
    elif command == "run":
        _run(words)
    elif command == "copy" and len(words) == 2:
        _copy(_recipe(words[:1]), Path(words[1]).expanduser())
    elif command == "import":
        _import(words)
    elif command == "compare" and words:
        _compare(words)
    else:
        _fail(
            "write `plainloop run RECIPE [FLAGS]`, `copy RECIPE DIR`, `import FILE DIR` or `compare RUN...`. "
            "See `plainloop --help`."
        )


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


def _recipe(words: Sequence[str]) -> str:
    """The first of `words` that names one. If the first word is no option, it has to."""
    for word in words if words and words[0].startswith("-") else words[:1]:
        if word in _RECIPES:
            return word
    problem = f"{' '.join(words[:3])!r} names no recipe" if words else "name a recipe"
    _fail(f"{problem}. Choose from {', '.join(_RECIPES)}.")


def _configs(folder: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((_HOME / "configs" / folder).glob("*.yaml"))}


def _with_configs(words: Sequence[str], flag: str, folder: str) -> list[str]:
    """Where `flag` names no file of the user's, it names a packaged one: cpu, cpu.yaml or configs/RECIPE/cpu.yaml."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith(f"{flag}=") else [word])]
    for i, name in enumerate(words[1:], 1):
        if words[i - 1] == flag and not Path(name).expanduser().is_file():
            packaged = _configs(folder).get(name.removeprefix(f"configs/{folder}/").removesuffix(".yaml"))
            if not packaged:
                _fail(f"{flag} {name} is neither a file nor one of {', '.join(_configs(folder))}.")
            words[i] = str(packaged)
    return words


def _run(words: Sequence[str]) -> NoReturn:
    recipe = _recipe(words)
    options = _with_configs(words[: words.index(recipe)], "--config_file", "accelerate")
    flags = _with_configs(words[words.index(recipe) + 1 :], "--config", recipe)
    launcher = [] if {"-h", "--help"} & set(flags) else ["-P", "-m", "accelerate.commands.launch", "--quiet", *options]
    command = [sys.executable, *launcher, str(_HOME / f"train_{recipe}.py"), *flags]
    if sys.platform == "win32":  # there, exec would split paths at their spaces, and return to the prompt at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C too, and needs time to save
        raise SystemExit(subprocess.call(command))
    os.environ.setdefault("PET_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")  # it passes these on
    os.execv(sys.executable, command)


def _copy(recipe: str, target: Path) -> None:
    patterns = [
        f"train_{recipe}.py",
        "common/**/*.py",
        "docs/*.md",
        "requirements.txt",
        "requirements-funasr.txt",
        "requirements-lora.txt",
        "requirements-onnx.txt",
        "requirements-s3.txt",
        "LICENSE",
    ]
    patterns += [f"configs/{folder}/*" for folder in (recipe, "accelerate", "slurm")]
    files = {path: target / path.relative_to(_HOME) for pattern in patterns for path in _HOME.glob(pattern)}
    try:
        if taken := [new for old, new in files.items() if new.exists() and new.read_bytes() != old.read_bytes()]:
            _fail(f"{taken[0]} exists and differs, so nothing was copied. Choose another folder.")
        for old, new in files.items():
            if not new.exists():
                new.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(old, new)
    except OSError as error:
        _fail(f"cannot copy to {target}: {error.strerror}. Choose another folder.")
    print(f"copied {len(files)} files. In {target}, start with: accelerate launch train_{recipe}.py")


def _import(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="plainloop import", allow_abbrev=False)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--as", dest="kind", metavar="KIND")
    given = parser.parse_args(words)
    _own_module("common.recipes._importing").main(given.file, given.folder, given.kind)


def _own_module(name: str) -> ModuleType:
    """Installed, this file is part of a package. In a clone it is a script."""
    return importlib.import_module(f"{__package__}.{name}" if __package__ else name)


def _compare(folders: Sequence[str]) -> None:
    comparison = _own_module("_compare")
    try:
        print(comparison.compare(folders))
    except comparison.NoRun as error:
        _fail(comparison.printable(str(error)))


if __name__ == "__main__":
    main()
