"""Data sets of the `datasets` library: saved ones, those on the Hub, and folders laid out like those."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UsageError, explained, first_line, raise_if_out_of_memory, some
from common.files import could_be_hub_id
from readers.folders import METADATA_FILES
from readers.reading import Notes, watch, watch_loose
from readers.trees import Folder


def _import_datasets() -> Any:
    import datasets

    datasets.disable_progress_bars()
    return datasets


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def load_saved(folder: str) -> dict[str, Any]:
    """Each split of a folder that `save_to_disk` has written."""
    for path in Folder(folder).paths:
        watch(os.path.join(folder, path))
    with explained(f"{folder} cannot be read as a saved data set", "Save it again."):
        loaded = _import_datasets().load_from_disk(folder, keep_in_memory=False)
    return loaded if isinstance(loaded, dict) else {"rows": loaded}


class Repository(NamedTuple):
    """From owner/name:subset@revision."""

    name: str
    subset: str | None
    revision: str | None


def as_repository(source: str) -> Repository | None:
    """For a source that is no path as it stands."""
    parts = re.fullmatch(r"(.+?)(?::([\w.+=-]+))?(?:@([\w./-]+))?", source)
    if not parts:
        return None
    found = Repository(*parts.groups())
    if os.path.isdir(found.name):
        if found.revision:
            raise UsageError(f"{found.name} is a folder, which has no revisions. Drop @{found.revision}.")
        return found
    return found if could_be_hub_id(found.name) and not os.path.exists(os.path.dirname(found.name)) else None


def load_repository(repository: Repository) -> dict[str, Any]:
    """Each split, as a data set or as a `Folder` of files."""
    try:
        splits = _load(repository)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise UsageError(_explanation(repository, error)) from None
    if os.path.isdir(repository.name):
        for path in Folder(repository.name).paths:
            watch_loose(os.path.join(repository.name, path))
    return splits


def _load(repository: Repository) -> dict[str, Any]:
    datasets = _import_datasets()
    given = {"name": repository.subset, "revision": repository.revision}
    options = {key: value for key, value in given.items() if value}
    try:
        return dict(datasets.load_dataset(repository.name, keep_in_memory=False, **options))
    except Exception as error:
        raise_if_out_of_memory(error)
        if not any("torchcodec" in str(cause) for cause in _causes(error)):
            raise
    # `datasets` wants that library even to list sound and video files. They are read like any folder's instead.
    files = datasets.load_dataset_builder(repository.name, **options).config.data_files
    return {str(split): _fetched(repository, paths) for split, paths in files.items()}


def _fetched(repository: Repository, files: Any) -> Folder:
    """One split's files, on this disk."""
    if os.path.isdir(repository.name):
        root = os.path.realpath(repository.name)
        return Folder(root, [os.path.relpath(file, root).replace(os.sep, "/") for file in files])
    from huggingface_hub import HfFileSystem, snapshot_download

    places = [HfFileSystem().resolve_path(file) for file in files]
    paths = [place.path_in_repo for place in places]
    patterns = {os.path.join(os.path.dirname(path), "*" + os.path.splitext(path)[1]) for path in paths}
    wanted = [*sorted(patterns), *(f"*{name}" for name in METADATA_FILES)]
    root = snapshot_download(repository.name, repo_type="dataset", revision=places[0].revision, allow_patterns=wanted)
    return Folder(root, paths)


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _explanation(repository: Repository, error: BaseException) -> str:
    name, causes = repository.name, _causes(error)
    text = " ".join(map(str, causes))
    kinds = {type(cause).__name__ for cause in causes}
    if "Config name is missing" in text or "BuilderConfig" in text:
        subsets = re.findall(r"'([^']+)'", (re.findall(r"\[(.*?)\]", text) or [""])[0])
        problem = f"has no subset {repository.subset}" if repository.subset else "has several subsets"
        return f"{name} {problem}. Name one of {some(subsets, 10)}, as in {name}:{(subsets or ['SUBSET'])[0]}."
    if "RevisionNotFoundError" in kinds or "Revision '" in text:
        return f"{name} has no revision {repository.revision}. Name a branch, a tag or a commit."
    if "GatedRepoError" in kinds or "gated" in text:
        return f"{name} is gated. Accept its terms on the Hub, and run `hf auth login`."
    if "DatasetNotFoundError" in kinds:
        return f"{name} is not a file or folder, nor a data set on the Hub that you may read. Check the name."
    if "ConnectionError" in kinds or "OfflineModeIsEnabled" in kinds:
        return f"{name} is not a file or folder, and the Hub is out of reach: {first_line(error)}."
    return f"cannot load the data set {name}: {type(causes[-1]).__name__}: {first_line(causes[-1])}"


def point_out_subsets(folder: str) -> Notes:
    """A copy of a repository is read as the folder that it is, with all its subsets together."""
    notes = Notes()
    with suppress(OSError), open(os.path.join(folder, "README.md"), encoding="utf-8", errors="replace") as card:
        subsets = dict.fromkeys(re.findall(r"(?m)^\W*config_name: *['\"]?([\w.+=-]+)", card.read(1 << 20)))
        if len(subsets) > 1:
            first = next(iter(subsets))
            notes.add(f"warning: reading the subsets {some(subsets)} as one. For one alone, give {folder}:{first}")
    return notes
