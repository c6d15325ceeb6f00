"""The tables within a folder that list its files, such as train.txt beside val.txt, or labels.csv.

Each is read or refused, unless it adds nothing to what the folders say.
"""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from common.errors import UsageError, for_shell, some
from readers.layout import named_for_splits, split_named, stem_of
from readers.manifests import ListsNoFiles, Manifest
from readers.reading import Notes, Reading
from readers.samples import Rows, Sample
from readers.trees import Folder

_MOST_TABLES = 100  # that are opened to see whether they list files
_Found = tuple[list[Sample], Notes]
_Classes = Mapping[str, str | None]  # what the folders give each file; empty if they are no classes


def read_lists(
    tree: Folder,
    tables: Sequence[str],
    samples: Sequence[Sample],
    classes: Sequence[str | None],
    splits: Collection[str],
    reading: Reading,
) -> _Found:
    """The rows that count, for pictures or videos. The folders give these `splits`, and each sample these `classes`."""
    by_folder = dict(zip(map(place, samples), classes, strict=False))
    tables = [path for path, file in zip(tables, tree.samples(list(tables)), strict=True) if file.size]
    named = named_for_splits(tables)
    rows, notes = list[Sample](), Notes()
    if reading.splits != "none" and not (classes and set(named.values()) <= {*splits, "unused"}):
        rows, notes = _split_lists(tree, named, bool(classes), reading)
    if not _agrees_with_folders(rows, by_folder, f"the lists of {tree.root}", reading):
        return [], notes
    if notes.losses or (rows and (classes or any(row.label for row in rows))):
        return rows, notes
    if not rows:
        return _other_tables(tree, tables, set(map(place, samples)), by_folder, splits, reading)
    others = [path for path in tables if path not in named]
    files = {place(row) for row in rows if row.size}
    labelled, said = _other_tables(tree, others, files, {}, ("train", "val", "test"), reading)
    by_file = {place(row): row for row in labelled}
    for row in rows:
        if other := by_file.get(place(row)):
            row.label, row.rating = other.label, other.rating
    notes.include(said)
    return rows, notes


def place(sample: Sample) -> str:
    return os.path.abspath(sample.file)


def _agrees_with_folders(rows: Iterable[Sample], by_folder: _Classes, where: str, reading: Reading) -> bool:
    """A table may call the folders' classes by other names, but neither divide nor join them."""
    pairs = {(by_folder[place(row)], row.label) for row in rows if row.label and by_folder.get(place(row))}
    if reading.labels == "auto" and any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
        reading.doubt(
            f"the labels in {where} are not the folders' classes. To use them, give a table as --data. "
            "To take the folders for the classes, add --labels folders."
        )
        return False
    return True


# Tables that are named for the splits


def read_split_tables(tree: Folder, splits: Mapping[str, str], reading: Reading, lazily: bool) -> Rows:
    """`splits` is what `named_for_splits` gives."""
    used = [path for path, split in splits.items() if split != "unused"]
    twice = [stem for stem, count in Counter(posixpath.splitext(path)[0] for path in used).items() if count > 1]
    if twice:
        raise UsageError(f"{tree.root} has {twice[0]} in several formats. Give one as --data.")
    manifests = {}
    for path in used:
        if reading.text_columns:
            manifests[path] = Manifest(tree, path, reading, splits[path])
            continue
        with suppress(ListsNoFiles):
            manifest = Manifest(tree, path, reading, splits[path], of_tree=True)
            if manifest.finds_files and not manifest.finds_by_chance:
                manifests[path] = manifest
    if not reading.text_columns and not _divide(splits[path] for path in manifests):
        raise ListsNoFiles
    if reading.splits == "none":  # only speech comes here then, whose tables have its transcripts
        return Rows.join([each.as_split(None, lazily) for each in manifests.values()])
    notes = Notes()
    notes.add(f"splits: the tables {some(manifests, 6, 60)}", topic="splits")
    if unused := [path for path in splits if path not in manifests]:
        notes.add(f"note: not reading {some(unused, 6, 60)}")
    return Rows.join([Rows([], notes), *(each.as_split(splits[path], lazily) for path, each in manifests.items())])


def _divide(splits: Iterable[str]) -> bool:
    return {"train"} < set(splits) - {"unused"}


def _split_lists(tree: Folder, named: Mapping[str, str], has_classes: bool, reading: Reading) -> _Found:
    """Of several sets of them, a segmenter takes the one whose pictures have masks."""
    sets: dict[str, dict[str, str]] = defaultdict(dict)
    for path, split in named.items():
        sets[posixpath.dirname(path)][path] = split
    if not all(_divide(each.values()) for each in sets.values()):
        sets = {"": dict(named)} if _divide(named.values()) else {}
    found, notes = [], Notes()
    for splits in sets.values():
        try:
            listed, said = read_split_tables(tree, splits, reading, lazily=False)
            found.append((list(listed), said))
        except ListsNoFiles:
            pass
        except UsageError as error:
            notes.lose(f"the tables of {tree.root} cannot be read", f"{str(error).rstrip('.')}, or add --splits none")
            return [], notes
    if _repeats(file for rows, _ in found for file in {row.title for row in rows}):
        found = [each for each in found if all(row.mask for row in each[0])] or found
        found = list({frozenset((row.title, row.split) for row in each[0]): each for each in found}.values())
    rows = [row for each, _ in found for row in each]
    # One plain pair of lists may share a few files, which then count as copies.
    may_be_folds = has_classes or len(found) > 1 or list(named.values()).count("train") > len(sets)
    if may_be_folds and _repeats(file for file, _ in {(row.title, row.split) for row in rows}):
        reading.doubt(
            f"the lists of {tree.root} put some files into several splits: {some(named, 4, 60)}. Give the ones that "
            f"you mean as --data and --val_data, with --files_dir {for_shell(tree.root)}, or add --splits none."
        )
        if has_classes or any("/" in path for path in named):  # a run that has begun did not read such lists
            return [], notes
    if has_classes and (missing := [row.name for row in rows if not row.size]):
        notes.add(f"warning: {len(missing)} files that the lists name are missing, such as {some(missing[:1], 1, 90)}")
    notes.include(*(said for _, said in found))
    return rows, notes


def _repeats(names: Iterable[str]) -> bool:
    return max(Counter(names).values(), default=0) > 1


# Other tables

_NO_LABELS = re.compile(r"(?i)submission|licen[cs]e|readme|credits|attribution")
_LABELS = re.compile(r"(?i)label|class|annot|split|partition")  # in the name of a table without a header


def _other_tables(
    tree: Folder, tables: Sequence[str], files: set[str], by_folder: _Classes, splits: Collection[str], reading: Reading
) -> _Found:
    """The one that has labels or splits for all `files`. Others that could have any are refused."""
    wants_labels = reading.labels == "auto" and not reading.masks
    wants_splits = reading.splits == "auto" and not {"train", "val"} <= set(splits)
    tables = [path for path in tables if (wants_labels or wants_splits) and not _NO_LABELS.search(stem_of(path))]
    tables.sort(key=lambda path: (path.lower().endswith(".txt"), not _LABELS.search(stem_of(path)), path.count("/")))
    flags: dict[str, list[str]] = {}  # by table, those that it takes to go without
    usable, notes = [], Notes()
    for path in tables[:_MOST_TABLES]:
        if not (opened := _opened(tree, path, wants_labels and not by_folder, reading, notes)):
            continue
        manifest, rows = opened
        roles, stem = manifest.notes.roles, stem_of(path)
        is_whole = set(map(place, rows)) >= files
        has_labels = "label" in roles and bool(manifest.header or "label" in stem.lower())
        if has_labels and wants_labels:
            _agrees_with_folders(rows, by_folder, tree.where(path), reading)
        may_have_labels = manifest.header or ("label" in roles and (_LABELS.search(stem) or split_named(stem)))
        if wants_labels and may_have_labels and not by_folder:
            flags.setdefault(path, []).append("--labels none")
        stated = {row.split or "" for row in rows} if is_whole or "split" in roles else {split_named(stem) or ""}
        has_splits = wants_splits and bool(stated - {"", "unused", *splits})
        if has_splits:
            flags.setdefault(path, []).append("--splits none")
        if path not in flags:
            notes.add(f"note: not reading {path}. To use a table's labels, give it as --data", topic="not read")
        elif is_whole and (has_labels or has_splits or "rating" in roles) and ("label" not in roles or has_labels):
            usable.append((rows, manifest.notes))
    if len(flags) == len(usable) == 1:
        return usable[0]
    if flags:
        without = " ".join(sorted({flag for each in flags.values() for flag in each}))
        reading.doubt(
            f"files of {tree.root} are listed in {some(flags, 3, 60)}. To use a table, give it as --data, with "
            f"--label_column if need be. To go without, add {without}."
        )
    return [], notes


def _opened(
    tree: Folder, path: str, is_needed: bool, reading: Reading, notes: Notes
) -> tuple[Manifest, list[Sample]] | None:
    """With its rows, if it lists some of the files."""
    try:
        manifest = Manifest(tree, path, reading, of_tree=True)
        if manifest.finds_files and not manifest.finds_by_chance:
            rows = [row for row, _ in manifest.rows()]
            if any(row.size for row in rows):
                return manifest, rows
    except ListsNoFiles:
        pass
    except UsageError as error:
        with suppress(OSError), tree.open(path) as file:
            start = file.read(4096).lower().replace(b"\0", b"")
            if is_needed and any(ending.encode() in start for ending in reading.extensions):
                reading.doubt(f"{str(error).rstrip('.')}. To go without that table, add --labels none.")
        if not path.lower().endswith(".txt"):
            notes.add(f"note: not reading {path}: {error}", topic="not readable")
    return None
