"""The `plainloop` command, for an installed package.

    plainloop run [LAUNCHER OPTIONS] RECIPE [FLAGS]    `accelerate launch` with your configuration
    plainloop copy RECIPE DIR                          the script, what it imports and its configs, to edit
    plainloop import FILE DIR [--as KIND]              a published checkpoint, as the run folder DIR
    plainloop compare RUN...                           the settings that differ between runs, and their scores

With `run`, `--config NAME` may name a packaged config, and so may the launcher's `--config_file NAME`.
KIND is needed where the file does not tell: pycontrast, reiqa-quality, reiqa-content, or a timm model's name.
"""

import argparse
import ast
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_HOME = Path(__file__).resolve().parent
_RECIPES = ("distill", "contrast", "moe", "av", "asr", "finetune")


def main(argv: Sequence[str] | None = None) -> None:
    command, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    sys.path.insert(0, str(_HOME))  # another package here may be called `common` too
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
    configs = [path for folder in (recipe, "accelerate", "slurm") for path in _HOME.glob(f"configs/{folder}/*")]
    needed = [*_with_imports(_HOME / f"train_{recipe}.py"), *configs, _HOME / "requirements.txt", _HOME / "LICENSE"]
    files = {path: target / path.relative_to(_HOME) for path in needed}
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


def _with_imports(script: Path) -> set[Path]:
    """`script`, and each file of ours that it imports, however indirectly or late."""
    found, waiting = set(), [script]
    while waiting:
        path = waiting.pop()
        if path in found or not path.is_file():
            continue
        found.add(path)
        if path.parent != _HOME:
            waiting += [folder / "__init__.py" for folder in path.parents if _HOME in folder.parents]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module:
                modules = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
            else:
                continue
            for module in modules:
                location = _HOME.joinpath(*module.split("."))
                waiting += [location.with_suffix(".py"), location / "__init__.py"]
    return found


def _import(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="plainloop import", allow_abbrev=False)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--as", dest="kind", metavar="KIND")
    given = parser.parse_args(words)
    from recipes import importing

    importing.main(given.file, given.folder, given.kind)


def _compare(folders: Sequence[str]) -> None:
    from common.compare import compare
    from common.errors import UsageError
    from common.logs import printable

    try:
        print(compare(folders))
    except UsageError as error:
        _fail(printable(str(error)))


if __name__ == "__main__":
    main()
