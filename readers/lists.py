"""The tables within a folder that list its files, such as train.txt beside val.txt, or labels.csv.

Each is read or refused, unless it adds nothing to what the folders say.
"""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from common.errors import Misread, UsageError, some
from readers.layout import named_for_splits, split_named, stem_of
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
        rows, said = _other_table(tree, path, bool(classes), has_splits, reading)
        is_whole = {os.path.abspath(row.file) for row in rows} >= set(files)
        if rows and not is_whole and not has_splits and reading.splits == "auto" and split_named(stem_of(path)):
            said.roles.add("split")  # a val.txt without its train.txt
        if "label" in said.roles:
            _check_classes(rows, by_folder, tree.where(path), reading)
        if ("split" in said.roles and not has_splits) or ("columns" in said.roles and not classes):
            found[path] = (rows if is_whole and (not has_splits or "split" in said.roles) else []), said
    if not found:
        return [], notes
    (rows, said), *others = found.values()
    if rows and not others and said.roles & {"label", "split", "rating"}:
        return rows, said
    roles = set().union(*(said.roles for _, said in found.values()))
    flags = [flag for role, flag in [("columns", "--labels none"), ("split", "--splits none")] if role in roles]
    reading.doubt(
        f"files of {tree.root} are listed in {some(found, 3, 60)}. To use a table, give it as --data, with "
        f"--label_column if need be. To go without, add {' '.join(flags)}."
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


def _other_table(tree: Folder, path: str, has_classes: bool, has_splits: bool, reading: Reading) -> _Found:
    """No rows, unless it lists some of the files. It has the role "columns" if any of those could be labels."""
    wants_labels = reading.labels == "auto"
    if not wants_labels and (has_splits or reading.splits != "auto"):
        return [], Notes()
    try:
        manifest = Manifest(tree, path, reading, of_tree=True)
        rows = [row for row, _ in manifest.rows()] if manifest.finds_files else []
    except UsageError as error:
        if isinstance(error, Misread) and wants_labels and not has_classes and not path.lower().endswith(".txt"):
            reading.doubt(f"{str(error).rstrip('.')}. To go without that table, add --labels none.")
        return [], Notes()
    if not any(row.size for row in rows):
        return [], Notes()
    notes = manifest.notes
    if has_classes and not manifest.header:  # any column would be taken for the labels, such as a box's corner
        notes.roles.discard("label")
    if wants_labels and ("label" in notes.roles or manifest.header):
        notes.roles.add("columns")
    return rows, notes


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
