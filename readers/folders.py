"""The samples within one folder or archive.

First its files are listed, by its tables if it has any that count, and otherwise with their sidecars (`list_tree`).
Then the names of their folders may give splits and classes (`judge_folders`).
"""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from common.errors import UsageError, for_shell, some
from common.files import TextFile
from readers.layout import (
    FolderPath,
    find_classes,
    find_splits,
    folder_of,
    named_for_splits,
    nfc,
    split_named,
    split_of_shard,
    stem_key,
    stem_of,
)
from readers.lists import place, read_lists, read_split_tables
from readers.manifests import ListsNoFiles, Manifest
from readers.masks import find_masks, mask_files
from readers.reading import Notes, Reading
from readers.samples import Rows, Sample
from readers.sidecars import pair_sidecars, read_sidecars
from readers.subtitles import asks_for_subtitles, pair_subtitles, read_cues
from readers.tables import open_parquet, packed_columns
from readers.trees import Archive, Folder


class Contents(NamedTuple):
    samples: list[Sample]
    paths: list[str]  # of each, for what its folders say
    notes: Notes
    listed: bool = True  # by a table, in which case folder names are no classes
    unread: Sequence[str] = ()  # the tables that may yet label a split


def read_tree(tree: Folder, reading: Reading) -> Rows:
    """For a tree that is all of its source."""
    samples, paths, notes, listed, unread = list_tree(tree, reading)
    groups, numbers = group_by_folder(paths, (sample.split for sample in samples))
    judged = judge_folders(groups, notes.roles, listed, reading, packed=isinstance(tree, Archive))
    notes.include(judged.notes)
    for sample, number in zip(samples, numbers, strict=True):
        sample.split = judged.splits[number]
        if judged.labels:
            sample.label = judged.labels[number]
    if judged.labels:
        notes.include(label_flat_splits(tree, unread, samples, paths, reading))
    return Rows(samples, notes)


# A folder's tables

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.tsv", "metadata.parquet")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")


class Tables(NamedTuple):
    metadata: dict[str, str]  # the manifest of each folder that has one
    texts: list[str]  # all that could be tables, by their suffixes


def find_tables(tree: Folder) -> Tables:
    """A metadata.parquet is a manifest only if it holds no media, and no other lies beside it."""
    suffixes = (*TABLE_SUFFIXES, "metadata.parquet")
    found = [path for path in tree.paths if path.lower().endswith(suffixes)]
    named = [path for path in found if path.rpartition("/")[2].lower() in METADATA_FILES]
    with_text = {posixpath.dirname(path) for path in named if path.lower().endswith(TABLE_SUFFIXES)}
    metadata: dict[str, str] = {}
    for path in named:
        folder = posixpath.dirname(path)
        if path.lower().endswith(TABLE_SUFFIXES) or not (folder in with_text or _holds_media(tree, path)):
            metadata.setdefault(folder, path)
    return Tables(metadata, [path for path in found if path.lower().endswith(TABLE_SUFFIXES)])


def _holds_media(tree: Folder, path: str) -> bool:
    with open_parquet(tree.where(path), lambda: tree.open(path)) as parquet:
        return bool(packed_columns(parquet.schema_arrow))


# Listing


def list_tree(tree: Folder, reading: Reading) -> Contents:
    """A sample's split is so far that of a column, or of the name of its table or its archive."""
    media = [path for path in tree.paths if reading.wants(path)]
    tables = find_tables(tree)
    split = split_of_shard(tree.name) if isinstance(tree, Archive) else None
    if tables.metadata:
        contents = _by_metadata(tree, tables.metadata, media, reading)
    else:
        contents = _without_metadata(tree, tables.texts, media, reading, split)
    if split and contents.listed:
        for sample in contents.samples:
            sample.split = sample.split or split
    return contents


def _as_listed(rows: list[tuple[Sample, str]], notes: Notes) -> Contents:
    return Contents([sample for sample, _ in rows], [path for _, path in rows], notes)


def _by_metadata(tree: Folder, manifests: dict[str, str], media: list[str], reading: Reading) -> Contents:
    """A manifest speaks for its folder and all below it. Files elsewhere count, without labels."""
    rows, notes = [], Notes()
    for folder, name in manifests.items():
        manifest = Manifest(tree, name, reading)
        notes.include(manifest.notes)
        for sample, path in manifest.rows():
            sample.seconds = sample.seconds if sample.span else None  # files at hand are measured instead
            rows.append((sample, f"{folder}/" if folder and os.path.isabs(path) else path))
    if reading.masks:
        masks = {place(sample.mask) for sample, _ in rows if sample.mask}
        media = [path for path in mask_files(tree, reading).pictures if os.path.abspath(tree.where(path)) not in masks]
    named = {path for _, path in rows}
    rest = [path for path in media if path not in named]  # but perhaps listed under another spelling
    listed = {place(sample) for sample, _ in rows} if rest else set()
    pairs = zip(tree.samples(rest), rest, strict=True)
    others = [(sample, path) for sample, path in pairs if place(sample) not in listed]
    covered = tuple(posixpath.join(folder, "") for folder in manifests)
    if unlisted := [path for _, path in others if path.startswith(covered)]:
        count = f"{len(unlisted)} files of {tree.root}"
        notes.add(f"note: leaving out {count} that its metadata does not list, such as {unlisted[0]}")
    return _as_listed(rows + [(sample, path) for sample, path in others if not path.startswith(covered)], notes)


def _without_metadata(
    tree: Folder, tables: list[str], media: list[str], reading: Reading, split: str | None
) -> Contents:
    """The files with their sidecars, unless other tables or subtitles turn out to list the samples."""
    notes = Notes()
    masks = mask_files(tree, reading) if reading.masks else None
    if masks:
        media = masks.pictures
    elif reading.kind == "picture" and reading.labels != "folders":
        media = _without_masks(tree, media, reading, notes)

    paired = pair_sidecars(tree, media, reading)
    media = paired.media
    samples = tree.samples(paired.media)
    for sample in samples:
        sample.split = split
    notes.include(paired.notes, read_sidecars(tree, samples, paired, reading, split))

    # A file with a sample's name is about that sample, and is no table.
    sidecars = {path for paths in paired.sidecars.values() for path in paths}
    tables = [path for path in tables if path not in sidecars]
    tables = [path for path in tables if not any(map(reading.wants, tree.by_stem[stem_key(path)]))]
    if reading.text_columns:
        listing = _by_transcripts(tree, tables, samples, media, reading)
    elif not reading.predicting and not sidecars:
        listing = _by_own_tables(tree, tables, samples, media, reading)
    else:
        listing = _as_listed([], Notes())
    notes.include(listing.notes)
    if listing.samples:
        listed = set(map(place, listing.samples))
        unlisted = [sample for sample in samples if place(sample) not in listed]
        if unlisted:
            notes.add(f"note: leaving out {len(unlisted)} files of {tree.root} that its tables do not list")
        if not reading.text_columns:
            listing.samples.extend(replace(sample, split="unused") for sample in unlisted)
            listing.paths.extend("" for _ in unlisted)
        return listing._replace(notes=notes)

    if masks:
        notes.include(masks.describe(media))
        for sample, path in zip(samples, media, strict=True):
            sample.mask = masks.of(path)
    if not isinstance(tree, Archive):
        notes.add(f"layout: {len(media)} files, without a table")
    unread = [path for path in tables if path.lower().endswith((".txt", ".csv", ".tsv"))]
    return Contents(samples, media, notes, listed=False, unread=unread)


def _without_masks(tree: Folder, media: list[str], reading: Reading, notes: Notes) -> list[str]:
    """For a recipe that needs none."""
    masks, doubtful = find_masks(media, expected=False)
    if doubtful:
        reading.doubt(
            f"are {len(doubtful)} files such as {tree.where(doubtful[0])} masks? If they are samples, add "
            "--labels folders. If they are masks, give --data only the pictures."
        )
    if masks:
        example = next(path for path in media if path in masks)
        notes.add(
            f"note: leaving out {len(masks)} files that look like masks, such as {example}. "
            "If they are samples, add --labels folders"
        )
    return [path for path in media if path not in masks]


def _by_own_tables(
    tree: Folder, tables: list[str], samples: list[Sample], media: list[str], reading: Reading
) -> Contents:
    """Pictures and videos from the tables that list them. No samples, if the folders are to give the classes.

    Then the tables may still give `samples` their splits.
    """
    tables = [path for path in tables if not path.lower().endswith(".json")]
    if not tables:
        return _as_listed([], Notes())
    groups, numbers = group_by_folder(media, [None] * len(media))
    judged = judge_folders(groups, set(), False, replace(reading, settled=True, predicting=True), packed=False)
    classes = [judged.labels[number] for number in numbers] if len(set(judged.labels) - {None}) > 1 else []
    splits = set(filter(None, judged.splits))
    rows, notes = read_lists(tree, tables, samples, classes, splits, reading)
    if not classes:
        paths = dict(zip(map(place, samples), media, strict=True))  # folders give only the splits that a table does not
        return _as_listed([(row, "" if row.split else paths.get(place(row), "")) for row in rows], notes)
    if stated := {place(row): row.split for row in rows if row.split}:
        listed = set(stated.values())
        for sample, number in zip(samples, numbers, strict=True):
            own = judged.splits[number]
            sample.split = stated.get(place(sample), own if own and own not in listed else "unused")
        notes.roles.add("split")
    notes.roles -= {"label"}
    return _as_listed([], notes)


def _by_transcripts(
    tree: Folder, tables: list[str], samples: list[Sample], media: list[str], reading: Reading
) -> Contents:
    """Speech from tables or else from subtitles. No samples, if the sidecars have given transcripts."""
    found = _as_listed([], Notes())
    has_text = any(sample.text for sample in samples)
    if not has_text and not asks_for_subtitles(reading):
        found = _by_speech_tables(tree, tables, samples, media, reading)
    subtitles = pair_subtitles(tree, media, reading)
    if not subtitles:
        return found
    if has_text or found.samples:
        found.notes.add("note: there are transcripts, so the subtitles are not read. To read them: --text_column srt")
        return found
    found.notes.add("layout: recordings with subtitles, and one utterance for each cue")
    rows = []
    for recording, path in zip(samples, media, strict=True):
        cues, notes = read_cues(tree, recording, path, subtitles.get(path, []), reading)
        rows += [(cue, path) for cue in cues]
        found.notes.include(notes)
    return _as_listed(rows, found.notes)


def _by_speech_tables(
    tree: Folder, tables: list[str], samples: list[Sample], media: list[str], reading: Reading
) -> Contents:
    """From tables named for the splits or, failing that, from every table that turns out to list recordings."""
    rows, notes, errors = [], Notes(), []
    if named := named_for_splits(tables):
        try:
            listed, said = read_split_tables(tree, named, reading, lazily=False)
            return _as_listed([(sample, "") for sample in listed], said)  # their folders have no say
        except UsageError as error:
            if len(named) == len(tables):
                raise
            errors.append(error)
    listed_in: dict[str, str] = {}
    for name in [name for name in tables if name not in named]:
        try:
            manifest = Manifest(tree, name, reading)
            found = list(manifest.rows()) if manifest.finds_files else []
        except ListsNoFiles:
            continue
        except UsageError as error:
            errors.append(error)
            continue
        for _, path in found:
            if listed_in.setdefault(path, name) != name:
                raise UsageError(f"both {listed_in[path]} and {name} in {tree.root} list {path}. Give one as --data.")
        if found:
            rows += found
            notes.include(manifest.notes)
    if errors and (not rows or any(split_named(stem_key(name)) for name in named)):
        raise errors[0]
    for refusal in errors[:3]:
        notes.add(f"warning: {refusal}")
    if rows:  # the rest will be listed as lacking a transcript
        rows += [(sample, path) for sample, path in zip(samples, media, strict=True) if path not in listed_in]
    return _as_listed(rows, notes)


# What the names of folders say


_LACKS_A_LABEL = re.compile(r"(?i)[-_]*(no|without)[-_ ]?labels?")  # as a bottle may


class Group(NamedTuple):
    """Samples that have the same folder and the same split so far, and so are judged alike."""

    folder: FolderPath
    split: str | None
    first_stem: str
    size: int


def group_by_folder(paths: Sequence[str], splits: Iterable[str | None]) -> tuple[list[Group], list[int]]:
    """The groups, and the number of each sample's."""
    known: dict[tuple[str, str | None], int] = {}
    firsts: list[tuple[str, str | None]] = []
    numbers = []
    for path, split in zip(paths, splits, strict=True):
        number = known.setdefault((path[: path.rfind("/") + 1], split), len(known))
        if number == len(firsts):
            firsts.append((path, split))
        numbers.append(number)
    sizes = Counter(numbers)
    groups = [Group(folder_of(path), split, stem_of(path), sizes[i]) for i, (path, split) in enumerate(firsts)]
    return groups, numbers


class Judged(NamedTuple):
    splits: list[str | None]  # of each group
    labels: list[str | None]  # likewise; empty if the folders are no classes
    notes: Notes


def judge_folders(groups: Sequence[Group], roles: set[str], listed: bool, reading: Reading, packed: bool) -> Judged:
    """`roles` is what columns have supplied. In a `packed` source, a single folder is no class."""
    notes = Notes()
    files: Counter[FolderPath] = Counter()
    stems: dict[FolderPath, str] = {}  # of each folder's first file
    for group in groups:
        files[group.folder] += group.size
        stems.setdefault(group.folder, group.first_stem)

    splits = [group.split for group in groups]
    level = find_splits(files, reading.splits)
    if reading.splits == "folders" and not level and not any(splits):
        raise UsageError("--splits folders has found no folder with a name such as train or val. Drop it.")
    if level and not ("split" in roles and all(splits)):
        if level.question:
            reading.doubt(level.question)
        notes.add(level.describe(), topic="splits")
        by_folders = [level.split_of(group.folder) for group in groups]
        # A split that is stated holds, unless it is only the name of something like train.zip with all splits in it.
        if "split" not in roles and len(set(splits) - {None}) < 2 <= len(set(by_folders) - {None}):
            splits = by_folders
            notes.roles.add("folders")
        else:
            splits = [stated or other for stated, other in zip(splits, by_folders, strict=True)]

    if listed or "label" in roles or reading.labels == "none":
        return Judged(splits, [], notes)
    depth = level.depth if level else None
    classes, passed = find_classes(stems, depth, reading.labels == "folders", reading.no_label is not None)
    if classes and (unsure := [name for name in passed if _LACKS_A_LABEL.fullmatch(name) and name != reading.no_label]):
        reading.doubt(
            f"is the folder {unsure[0]} a class? If so, add --no_label none, or else --no_label {for_shell(unsure[0])}."
        )
    if passed:
        notes.add(f"not classes: the folders {some(passed)} (--labels folders overrules that)")
    if len(set(classes.values())) < (2 if packed else 1):
        return Judged(splits, [], notes)
    notes.roles.add("folders")
    notes.add("labels: folder names (--labels none overrules that)", topic="labels")
    return Judged(splits, [classes.get(group.folder) for group in groups], notes)


def label_flat_splits(
    tree: Folder, tables: Sequence[str], samples: Sequence[Sample], paths: Sequence[str], reading: Reading
) -> Notes:
    """A split without class folders takes its labels from a table whose path names it: val/val_annotations.txt."""
    notes = Notes()
    classes = {sample.label for sample in samples if sample.split == "train" and sample.label}
    for split in ("val", "test"):
        candidates = [path for path in tables if split_of_shard(path) == split]
        if len(classes) < 2 or not candidates:
            continue
        own = {stem_key(path): sample for sample, path in zip(samples, paths, strict=True) if sample.split == split}
        if not own or any(sample.label in classes for sample in own.values()):
            continue
        refusals = []
        for path in candidates:
            try:
                labels = _labels_by_stem(tree.text(path, reading.encoding), own.keys(), classes)
            except UsageError as error:
                refusals.append(str(error).rstrip("."))
                continue
            if 2 * len(labels) > len(own):
                for stem, sample in own.items():
                    sample.label = labels.get(stem)
                notes.add(f"labels of the {split} split: {tree.where(path)}")
                break
        else:
            if refusals:
                notes.lose(f"the {split} split has no labels, as a table cannot be read", refusals[0])
    return notes


def _labels_by_stem(file: TextFile, stems: Collection[str], classes: set[str]) -> dict[str, str]:
    """From the one column that holds nothing but classes. Box corners can look like classes too.

    Each line is split by itself: such a table needs no header, and its rows may have any number of boxes.
    """
    columns: dict[int, dict[str, str]] = defaultdict(dict)
    for line in file.lines():
        separator = next((each for each in "\t,;|" if each in line), " ")
        cells = [nfc(cell.strip('" \n')) for cell in line.split(separator)]
        keys = [stem_key(cell.replace("\\", "/")) for cell in cells[:2]]
        own = next((number for number, key in enumerate(keys) if key in stems), None)
        if own is None:
            continue
        for number, cell in enumerate(cells):
            if number != own:
                columns[number][keys[own]] = cell if cell in classes else cell.split(" ")[0]
    fitting = [labels for labels in columns.values() if classes.issuperset(labels.values())]
    return fitting[0] if len(fitting) == 1 else {}
