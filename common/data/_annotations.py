"""Labels for a split whose files lie in no class folders, from a table that lies with it."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from ..errors import UsageError
from ._cells import nfc
from ._reading import Reading
from ._record import watch
from ._split_names import split_of_shard
from ._trees import Folder, stem_key
from .samples import Sample


def annotate(tree: Folder, samples: Sequence[Sample], paths: Sequence[str], reading: Reading) -> None:
    classes = {sample.label for sample in samples if sample.split == "train" and sample.label}
    for split in ("val", "test"):
        own = {stem_key(path): sample for sample, path in zip(samples, paths, strict=True) if sample.split == split}
        if len(classes) < 2 or not own or any(sample.label in classes for sample in own.values()):
            continue
        tables = [path for path in tree.paths if path.lower().endswith((".txt", ".csv", ".tsv"))]
        for path in tables:
            if split_of_shard(path) == split and stem_key(path) not in own:
                labels = _labels(tree, path, set(own), classes, reading)
                if 2 * len(labels) > len(own):
                    for key, sample in own.items():
                        sample.label = labels.get(key)
                    reading.tell(f"labels of the {split} split: {tree.where(path)}")
                    break


def _labels(tree: Folder, path: str, stems: set[str], classes: set[str], reading: Reading) -> dict[str, str]:
    """By stem, from the one column that holds nothing but classes. Box corners can look like classes too."""
    columns: dict[int, dict[str, str]] = defaultdict(dict)
    watch(tree.where(path))
    with suppress(UsageError):
        for line in reading.text_file(tree.where(path), lambda: tree.open(path)).lines():
            separator = next((each for each in "\t,;|" if each in line), " ")
            cells = [nfc(cell.strip('" \n')) for cell in line.split(separator)]
            keys = [stem_key(cell.replace("\\", "/")) for cell in cells[:2]]
            if own := next((number for number, key in enumerate(keys, 1) if key in stems), 0):
                for number, cell in enumerate(cells, 1):
                    if number != own:
                        columns[number][keys[own - 1]] = cell if cell in classes else cell.split(" ")[0]
    fitting = [labels for labels in columns.values() if classes.issuperset(labels.values())]
    return fitting[0] if len(fitting) == 1 else {}
