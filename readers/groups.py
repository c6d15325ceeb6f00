"""Which samples belong together, such as a speaker's or a video's, and a held-out share that divides no such group.

A grouping is a column of text with each sample's group. A sample that has none is one by itself.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.copies import firsts
from readers.index import TEXT, Index, as_texts, canonical, joined, lot
from readers.layout import split_named

COLUMN, VIDEO, RECORDING, COPIES = "groups", "videos", "recordings", "equal files"  # as messages call them


def groupings(*parts: Index) -> dict[str, Any]:
    """Those that apply, through all of `parts`."""

    def column(name: str) -> Any:
        return pa.concat_arrays([part.column(name) for part in parts])

    def any_has(*names: str) -> bool:
        return any(part.has(name) for part in parts for name in names)

    names = canonical(column("name"))
    found = {COLUMN: column("group"), VIDEO: _videos(names, column("label"), any_has("mask_name"))}
    if any_has("start", "channel"):
        found[RECORDING] = where_shared(firsts(names), names)
    return {kind: groups for kind, groups in found.items() if groups.null_count < len(groups)}


def where_shared(first: np.ndarray, names: Any) -> Any:
    """The grouping of rows that have the same `first`, under the name of that."""
    return names.take(pa.array(first, mask=np.bincount(first)[first] < 2))


def merged(columns: Sequence[Any]) -> Any:
    """Rows that share a group in any of these groupings are one group, which has the first of their names."""
    if len(columns) == 1:
        return columns[0]
    distinct = [column.drop_null().unique().sort() for column in columns]
    names = pa.concat_arrays(distinct)
    keys, start = [], 0
    for column, own in zip(columns, distinct, strict=True):
        rows = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
        keys.append((rows, start + pc.index_in(column.drop_null(), own).to_numpy()))
        start += len(own)
    least, group = np.arange(len(names)), np.full(len(columns[0]), len(names))
    while True:
        before = least.copy()
        for rows, codes in keys:
            group[rows] = np.minimum(group[rows], least[codes])
        for rows, codes in keys:
            np.minimum.at(least, codes, group[rows])
        least = least[least]
        if np.array_equal(before, least):
            return names.take(pa.array(group, mask=group == len(names)))


# A video's frames. Cameras and exports number their photos too, so a number at the end of a name says nothing alone.

_NAMED = r"(?:(?:[^/]*[^a-z/])?(?:video|vid|clip|seq|sequence|movie)[-_ ]?\d+[a-z]*|[^/]+[._](?:mp4|avi|mov|mkv|webm))"
_NUMBER = r"(?P<number>\d+)\.(?:jpe?g|png|webp|bmp|tiff?|p[pg]m)$"
# clip3_frame_0012.jpg, drive_f0012.jpg, video7_0012.jpg and walk.mp4-12.jpg
_BY_NAME = rf"(?i)^(?:(?P<video>.*[^-_. ])(?:[-_. ]*frame[-_. ]?|_f)|(?P<named>{_NAMED})[-_. ]+){_NUMBER}"
# walk/frame12.jpg, vid7/img_12.jpg and walk/000012.jpg, perhaps with a wrapper in between
_BY_FOLDER = rf"(?i)^(?P<word>frame|img|image|)[-_. ]?{_NUMBER}"
_WRAPPERS = "images?|imgs?|jpegimages|photos|pictures|pics|frames|rgb|data"
_NO_VIDEO = rf"(?i)^$|\.(tar|zip|parquet)$|^({_WRAPPERS}|part|shard|batch|chunk|fold|unlabell?ed|unsorted)[-_ ]?\d*$"


def _videos(names: Any, labels: Any, masked: bool) -> Any:
    if pc.any(pc.match_substring(names, "#")).as_py():  # rows of Parquet
        names = pc.replace_substring_regex(names, r"(?s)^.*?#\d+:", "")
    paths = joined(_text(b""), names, between=b"/")
    parts = pc.split_pattern(paths, "/", max_splits=1, reverse=True)
    folders, files, labels = pc.list_element(parts, 0), pc.list_element(parts, 1), labels.fill_null(b"")
    videos = pc.coalesce(_videos_by_name(folders, files, labels), _videos_by_folder(folders, files, labels, masked))
    if videos.null_count == len(videos):
        return videos
    return where_shared(firsts(videos), pc.replace_substring_regex(videos, "^/", ""))


def _videos_by_name(folders: Any, files: Any, labels: Any) -> Any:
    likely = pc.match_substring_regex(files, _BY_NAME)  # which is much faster than extracting
    if not pc.any(likely).as_py():
        return pa.nulls(len(files), TEXT)
    video, named, number = pc.extract_regex(pc.if_else(likely, files, None), _BY_NAME).flatten()
    video = pc.if_else(likely, joined(video, named, between=b""), None)
    is_class = pc.or_(pc.equal(labels, video), pc.equal(labels, joined(video, _text(b"frame"), between=b"_")))
    video = pc.if_else(is_class, None, video)  # as with picture_frame_12.jpg
    frames = joined(video, number).filter(video.is_valid())
    if len(frames.unique()) == len(frames):  # so a video's frames may lie in the folders of several classes
        return video
    return pc.if_else(video.is_valid(), joined(folders, video, between=b"/"), None)


def _videos_by_folder(folders: Any, files: Any, labels: Any, masked: bool) -> Any:
    codes = pc.dictionary_encode(folders)
    last = pc.replace_substring_regex(codes.dictionary, rf"(?i)/({_WRAPPERS})\d*$", "")
    last = pc.replace_substring_regex(last, r"(?s)^.*/", "")
    is_split = pa.array([bool(split_named(name)) for name in as_texts(last)], pa.bool_())
    likely = pc.invert(pc.or_(is_split, pc.match_substring_regex(last, _NO_VIDEO))).take(codes.indices)
    likely = pc.and_(likely, pc.not_equal(last.take(codes.indices), labels))
    if not pc.any(likely).as_py():
        return pa.nulls(len(files), TEXT)
    word, number = pc.extract_regex(pc.if_else(likely, files, None), _BY_FOLDER).flatten()
    named = pc.match_substring_regex(last, f"(?i)^{_NAMED}").take(codes.indices)
    shown = pc.or_(named, pc.match_substring(word, "frame", ignore_case=True))
    # Bare numbers are frames if they start again in each folder, and the folders are known not to be the classes.
    bare = pc.and_(pc.equal(word, b""), pc.greater_equal(pc.binary_length(number), 4))
    if not masked:
        bare = pc.and_(bare, pc.not_equal(labels, b""))
    numbers = number.filter(bare)
    if len(numbers.unique()) <= 0.75 * len(numbers):
        shown = pc.or_(shown, bare)
    return pc.if_else(shown, folders, None)


def _text(value: bytes) -> Any:
    return pa.scalar(value, TEXT)


# Holding out


def hold_out_groups(samples: Index, groups: Any, usable: np.ndarray, count: int, most: float) -> np.ndarray | None:
    """For each sample: whole groups with about `count` of the `usable` samples, and the classes in proportion.

    None if there is no such share of use: one that has at `most` so many, scores most classes and leaves all of them in
    training. It depends on names and labels alone.
    """
    names = pc.dictionary_encode(pc.coalesce(groups, samples.titles()))
    group = names.indices.to_numpy()
    labels = samples.column("label").fill_null(b"")
    label = pc.index_in(labels, labels.unique().sort()).to_numpy()
    classes, total = int(label.max()) + 1, int(usable.sum())
    if total < 2:
        return None
    # The cells of a table of groups and classes, and where each group's begin.
    cells, amounts = np.unique(group[usable].astype(np.int64) * classes + label[usable], return_counts=True)
    cell_group, cell_class = np.divmod(cells, classes)
    starts = np.searchsorted(cell_group, np.arange(len(names.dictionary) + 1))
    sizes = np.bincount(group[usable], minlength=len(names.dictionary))
    lots = _lots(samples, groups, names)
    whole = np.bincount(label[usable], minlength=classes)
    left, held = whole.copy(), np.zeros(len(sizes), bool)
    scored = whole > 0
    scored[label[~samples.filled("label")][:1]] = False  # having no label is no class

    def take(number: int) -> bool:
        own = slice(starts[number], starts[number + 1])
        empties_a_class = (scored[cell_class[own]] & (amounts[own] == left[cell_class[own]])).any()
        then_held = total - left.sum() + sizes[number]
        if held[number] or empties_a_class or then_held > most or then_held == total:
            return False
        left[cell_class[own]] -= amounts[own]
        held[number] = True
        return True

    # Through the classes in turn, a group is taken whenever the share has fallen behind by half of its size.
    present = np.flatnonzero(sizes)
    order = present[np.lexsort((lots[present], cell_class[starts[present]]))]
    behind = 0.0
    for number, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        behind += size * count / total
        if behind >= size / 2 and take(number):
            behind -= size

    # Where groups are large, that passes over classes which a share of single samples would have had.
    due = scored & (whole * count >= total)
    smallest_first = np.lexsort((lots[cell_group], sizes[cell_group], cell_class))
    bounds = np.searchsorted(cell_class[smallest_first], np.arange(classes + 1))
    for number in np.flatnonzero(due & (left == whole)):
        if left[number] == whole[number]:
            any(map(take, cell_group[smallest_first[bounds[number] : bounds[number + 1]]]))
    if 2 * (total - left.sum()) < count:
        any(map(take, present[np.lexsort((lots[present], np.abs(sizes[present] - count)))]))

    has = (due & (left < whole)).sum()
    if 4 * (total - left.sum()) < count or has < min(2, due.sum()) or 2 * has < due.sum():
        return None
    return held[group]


def _lots(samples: Index, groups: Any, names: Any) -> np.ndarray:
    """For each of the `names`. A sample without a group has its lot already."""
    first = np.unique(names.indices.to_numpy(), return_index=True)[1]
    lots = samples.numbers("lot")[first]
    named = np.flatnonzero(groups.is_valid().to_numpy(zero_copy_only=False)[first])
    lots[named] = np.array([lot(name) for name in as_texts(names.dictionary.take(named))], np.uint64)
    return lots
