"""The tables within a folder that list its files, such as train.txt beside val.txt, or labels.csv.

Each is read or refused, unless it adds nothing to what the folders say.
"""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from common.errors import Misread, UsageError, some
from readers.layout import named_for_splits
from readers.manifests import ListsNoFiles, Manifest
from readers.reading import Notes, Reading
from readers.samples import Rows, Sample
from readers.trees import Folder

_MOST_TABLES = 20  # that are opened to see whether they list files
_Found = tuple[list[Sample], Notes]


def read_split_tables(tree: Folder, splits: Mapping[str, str], reading: Reading, lazily: bool) -> Rows:
    """`splits` is what `named_for_splits` gives."""
    used = [path for path, split in splits.items() if split != "unused"]
    twice = [stem for stem, count in Counter(posixpath.splitext(path)[0] for path in used).items() if count > 1]
    if twice:
        raise UsageError(f"{tree.root} has {twice[0]} in several formats. Give one as --data.")
    notes = Notes()
    notes.add(f"splits: the tables {some(used, 6, 60)}", topic="splits")
    if unused := [path for path in splits if path not in used]:
        notes.add(f"note: not reading {some(unused, 6, 60)}")
    manifests = {path: Manifest(tree, path, reading, splits[path], of_tree=not reading.text_columns) for path in used}
    if not reading.text_columns and not all(manifest.finds_files for manifest in manifests.values()):
        raise ListsNoFiles
    return Rows.join([Rows([], notes), *(each.as_split(splits[path], lazily) for path, each in manifests.items())])


def read_lists(
    tree: Folder,
    tables: Sequence[str],
    samples: Sequence[Sample],
    classes: Sequence[str | None],
    has_splits: bool,
    reading: Reading,
) -> _Found:
    """The rows that count, for pictures or videos. The folders give each sample these `classes`, if any."""
    files = [os.path.abspath(sample.file) for sample in samples]
    by_folder = dict(zip(files, classes, strict=False))
    rows, notes = list[Sample](), Notes()
    if reading.splits == "auto" and not (classes and has_splits):
        rows, notes = _split_lists(tree, tables, reading)
    if rows:
        _check_classes(rows, by_folder, f"the lists of {tree.root}", reading)
        return rows, notes
    if notes.losses:
        return [], notes

    found: dict[str, _Found] = {}
    for path in sorted(tables, key=lambda path: (path.lower().endswith(".txt"), path.count("/")))[:_MOST_TABLES]:
        with suppress(ListsNoFiles):
            found |= _other_table(tree, path, bool(classes), has_splits, reading)
    if classes:
        for path, (rows, _) in found.items():
            _check_classes(rows, by_folder, tree.where(path), reading)
        found = {path: each for path, each in found.items() if "split" in each[1].roles and not has_splits}
    if not found:
        return [], notes
    path, (rows, said) = next(iter(found.items()))
    is_whole = {os.path.abspath(row.file) for row in rows} >= set(files) and (not has_splits or "split" in said.roles)
    if len(found) == 1 and is_whole and said.roles & {"label", "split", "rating", "mask"}:
        return rows, said
    without = "--splits none" if classes or reading.masks or reading.labels == "none" else "--labels none --splits none"
    reading.doubt(
        f"the files of {tree.root} are listed in {some(found, 3, 60)}. To use a table, give it as --data, with "
        f"--label_column if need be. To go without, add {without}."
    )
    return [], notes


def _split_lists(tree: Folder, tables: Sequence[str], reading: Reading) -> _Found:
    """From tables named for the splits. Of several sets, a segmenter takes the one whose pictures have masks."""
    named = named_for_splits(tables)
    sets: dict[str, dict[str, str]] = defaultdict(dict)
    for path, split in named.items():
        sets[posixpath.dirname(path)][path] = split
    if len(sets) == 1 or not all(map(_divides, sets.values())):
        sets = {"": named}
    found, notes = [], Notes()
    for splits in filter(_divides, sets.values()):
        try:
            rows, said = read_split_tables(tree, splits, reading, lazily=False)
            found.append((list(rows), said))
        except ListsNoFiles:
            pass
        except UsageError as error:
            notes.lose(f"the tables of {tree.root} cannot be read", str(error).rstrip("."))
            return [], notes
    files = [{row.file for row in rows} for rows, _ in found]
    training = [row.title for rows, _ in found for row in rows if row.split == "train"]
    has_folds = list(named.values()).count("train") > len(sets) and 3 * len(set(training)) < 2 * len(training)
    if not has_folds and len(set().union(*files)) == sum(map(len, files)):
        notes.include(*(said for _, said in found))
        return [row for rows, _ in found for row in rows], notes
    masked = [each for each in found if all(row.mask for row in each[0])]
    different = {frozenset((row.file, row.split) for row in rows) for rows, _ in masked or found}
    if len(different) > 1 or has_folds:
        reading.doubt(
            f"{tree.root} has several lists for a split, among {some(named, 4, 60)}. Give the ones that you mean as "
            f"--data and --val_data, with --files_dir {tree.root}, or add --splits none."
        )
        return [], notes
    return (masked or found)[0]


def _divides(splits: Mapping[str, str]) -> bool:
    return {"train"} < set(splits.values()) - {"unused"}


def _other_table(tree: Folder, path: str, has_classes: bool, has_splits: bool, reading: Reading) -> dict[str, _Found]:
    """By its path, if it says something of the files that the run could use."""
    wants_labels = reading.labels == "auto"
    if not wants_labels and (has_splits or reading.splits != "auto") and not reading.masks:
        return {}
    try:
        manifest = Manifest(tree, path, reading, of_tree=True)
        rows = [row for row, _ in manifest.rows()] if manifest.finds_files else []
    except UsageError as error:
        if isinstance(error, Misread) and not has_classes and not path.lower().endswith(".txt") and wants_labels:
            reading.doubt(f"{str(error).rstrip('.')}. To go without that table, add --labels none.")
        return {}
    roles = manifest.notes.roles
    if has_classes:  # without a header, any column would be taken for the labels
        useful = "split" in roles or (wants_labels and "label" in roles and bool(manifest.header))
    else:
        useful = bool(roles & {"split", "mask"} or (wants_labels and (manifest.header or "label" in roles)))
    return {path: (rows, manifest.notes)} if useful and any(row.size for row in rows) else {}


def _check_classes(rows: Sequence[Sample], by_folder: Mapping[str, str | None], where: str, reading: Reading) -> None:
    """A table may call the folders' classes by other names, but not divide them."""
    if reading.labels != "auto":
        return
    labels: dict[str, str] = {}
    for row in rows:
        folder = by_folder.get(os.path.abspath(row.file))
        if folder and row.label and labels.setdefault(folder, row.label) != row.label:
            reading.doubt(
                f"the files in the folder {folder} have different labels in {where}. To use those, give the table as "
                "--data. To take the folders for the classes, add --labels folders."
            )
            return
