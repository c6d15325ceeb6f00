"""From what the user names with --data to a list of samples."""

import glob
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from .._hub import could_be_hub_id
from ..errors import UsageError
from ..logs import say
from ._cells import nfc
from ._manifests import AUDIO_NAMES, MANIFEST_SUFFIXES, METADATA_FILES, VIDEO_NAMES, Columns, Manifest
from ._shards import is_saved_dataset, read_dataset, read_parquet, read_tar
from ._split_names import split_of_folder
from ._stores import Files
from .samples import Sample

_SHARDS = (".parquet", ".tar", ".tar.gz", ".tgz")
_JUNK_FOLDERS = ("__MACOSX", "@eaDir")  # and everything whose name starts with a dot
_FEW_LOOSE_FILES = 10  # so few beside shards are previews; more, and the shards are someone's backup


def read_source(
    source: str,
    extensions: Collection[str],
    *,
    file_column: str | None = None,
    label_column: str | None = None,
    rating_column: str | None = None,
    text_columns: Sequence[str] = (),
) -> list[Sample]:
    """List a folder, manifest, shard, pattern, single file or Hub data set. No sample is decoded."""
    media = AUDIO_NAMES if ".wav" in extensions else VIDEO_NAMES if ".mp4" in extensions else ()
    columns, path = Columns(file_column, label_column, rating_column, media, text_columns), Path(source)
    if path.is_dir():
        saved = is_saved_dataset(path)
        samples = read_dataset(source, columns) if saved else _read_folder(source, extensions, columns)
    elif path.is_file() and path.suffix.lower() in MANIFEST_SUFFIXES:
        samples = Manifest(path, columns, Files(os.path.dirname(source))).located()
        _splits_from_folders([sample for sample in samples if sample.split is None])
    elif matches := [source] if path.is_file() else sorted(glob.glob(source, recursive=True)):
        root = os.path.commonpath([os.path.dirname(match) for match in matches])
        names = [os.path.relpath(match, root or ".") for match in matches]
        samples = _read_files(root, names, extensions, columns)
    elif could_be_hub_id(source) and not path.parent.exists():
        samples = read_dataset(source, columns)
    else:
        raise UsageError(f"{source} does not exist. Give a folder, a manifest, shards, or a Hub id like owner/name.")
    if not samples:
        usual = ", ".join(list(extensions)[:4])
        raise UsageError(f"found no samples in {source}. Expected files such as {usual}, a manifest, Parquet or tars.")
    if label_column and all(sample.label is None for sample in samples):
        raise UsageError(f"{source} has no values in a column {label_column!r}. Check --label_column.")
    return samples


def _walk(folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Visible files, in an order that is the same on every system. Follows links, but not in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: nfc(entry.name))
    except OSError as error:
        say(f"warning: cannot list {folder}: {error.strerror}; leaving it out")
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _JUNK_FOLDERS:
            continue
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name


def _read_folder(root: str, extensions: Collection[str], columns: Columns) -> list[Sample]:
    names = list(_walk(root))
    manifests: dict[str, str] = {}
    for name in names:
        if os.path.basename(name).lower() in METADATA_FILES:
            manifests.setdefault(os.path.dirname(name), name)
    if not manifests:
        return _read_files(root, names, extensions, columns)

    # A manifest speaks for its folder and all below it. Files elsewhere count, without labels.
    files = Files(root)
    samples = []
    for folder, name in manifests.items():
        samples += Manifest(Path(root, name), columns, files).located(folder)
    listed, covered = {sample.name for sample in samples}, tuple(os.path.join(folder, "") for folder in manifests)
    others = [name for name in names if _suffix(name) in extensions and name not in listed]
    if unlisted := [name for name in others if name.startswith(covered)]:
        say(f"note: leaving out {len(unlisted)} files of {root} that its metadata does not list, such as {unlisted[0]}")
    samples += [files.sample(name) for name in others if not name.startswith(covered)]
    _splits_from_folders([sample for sample in samples if sample.split is None])
    return samples


def _read_files(root: str, names: list[str], extensions: Collection[str], columns: Columns) -> list[Sample]:
    loose = [name for name in names if _suffix(name) in extensions]
    shards = [name for name in names if name.lower().endswith(_SHARDS)]
    use_shards = bool(shards) and len(loose) < _FEW_LOOSE_FILES
    if loose and shards:
        say(f"note: {root} holds both shards and loose files; reading only the {'shards' if use_shards else 'files'}")
    if use_shards:
        return [sample for name in shards for sample in _read_shard(root, name, extensions, columns)]
    files = Files(root)
    samples = [files.sample(name) for name in loose]
    _labels_from_folders(samples, _splits_from_folders(samples))
    return samples


def _read_shard(root: str, name: str, extensions: Collection[str], columns: Columns) -> list[Sample]:
    if _suffix(name) == ".parquet":
        return read_parquet(root, name, columns)
    return read_tar(root, name, extensions, columns)


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _splits_from_folders(samples: list[Sample]) -> int:
    """Mark the splits, if the tree has them. Returns how many leading folders are not classes.

    Only whole folder names count, and `train` needs company: `test_tube` is a class, and so is `train`
    between `bus` and `car`.
    """
    folders = {tuple(sample.name.split("/")[:-1]) for sample in samples}
    depth = 0
    while folders:
        tops = {folder[depth].lower() for folder in folders if len(folder) > depth}
        splits = {split_of_folder(top) for top in tops} - {None}
        train_holds_classes = sum(len(f) > depth + 1 and f[depth].lower() == "train" for f in folders) > 1
        if "train" in splits and (len(splits) > 1 or len(tops) == 1 or train_holds_classes):
            for sample in samples:
                parts = sample.name.split("/")
                sample.split = split_of_folder(parts[depth]) if len(parts) > depth + 1 else None
            return depth + 1
        if len(tops) != 1 or any(len(folder) <= depth + 1 for folder in folders):
            break
        depth += 1  # one folder that only wraps others, as unpacked archives have
    return depth


def _labels_from_folders(samples: list[Sample], depth: int) -> None:
    for sample in samples:
        parts = sample.name.split("/")
        sample.label = nfc(parts[depth]) if len(parts) > depth + 1 else None
