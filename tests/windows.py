"""Windows' rules for paths and files, on a system that has other ones.

The project's modules get `ntpath`, and names with backslashes from `glob`. The file system takes those as separators,
and refuses to replace or delete a file that this process has open or mapped, or to rename a folder that holds one.
"""

import builtins
import glob
import io
import ntpath
import os
import pathlib
import sys
import types

import psutil


def slashed(path):
    return path.replace("\\", "/") if isinstance(path, str) else path


def like(module, **changes):
    copy = types.ModuleType(module.__name__)
    vars(copy).update(vars(module), **changes)
    return copy


class Path(pathlib.PosixPath):
    def __new__(cls, *parts):
        return pathlib.PosixPath(*map(slashed, parts))


def in_use(path):
    path, process = os.path.realpath(path), psutil.Process()
    with open("/proc/self/maps") as maps:
        mapped = [line.rstrip("\n").split(maxsplit=5)[-1] for line in maps if path in line]
    held = [*mapped, *(file.path for file in process.open_files())]
    return any(name == path or name.startswith(f"{path}/") for name in held)


def follow_windows_rules(monkeypatch):
    """For the modules that have been imported. Returns the list to which each refused change is added."""
    refused = []

    def translating(function):
        return lambda path=".", *args, **options: function(slashed(path), *args, **options)

    def unless_in_use(function):
        def change(*paths, **options):
            folder = f"/proc/self/fd/{options['dir_fd']}" if options.get("dir_fd") is not None else ""
            for path in paths:
                if in_use(os.path.join(folder, slashed(os.fspath(path)))):
                    refused.append(f"{function.__name__} {path}")
                    raise PermissionError(13, "The file is being used by another process", path)
            return function(*map(slashed, paths), **options)

        return change

    for module, name in [
        (builtins, "open"),
        (io, "open"),
        (os, "stat"),
        (os, "lstat"),
        (os, "scandir"),
        (os, "listdir"),
    ]:
        monkeypatch.setattr(module, name, translating(getattr(module, name)))
    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, unless_in_use(getattr(os, name)))

    def matches(pattern, **options):
        return [name.replace("/", "\\") for name in glob.glob(slashed(pattern), **options)]

    paths = like(ntpath, realpath=lambda path: os.path.realpath(slashed(path)).replace("/", "\\"))
    replacements = {"os": like(os, path=paths, sep="\\", name="nt"), "glob": like(glob, glob=matches), "Path": Path}
    for name, module in list(sys.modules.items()):
        # The settings make models' paths absolute, for libraries whose native code knows nothing of this.
        if name.startswith(("common.", "readers.", "recipes.", "train_")) and name != "common.config":
            for attribute in replacements.keys() & vars(module).keys():
                monkeypatch.setattr(module, attribute, replacements[attribute])
    return refused
