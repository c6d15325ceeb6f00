"""What can be said of labels only when all of them are known."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from .._messages import quoted, some
from ._cells import list_of_labels
from ._index import Index
from ._record import tell
from ._texts import mapped

_DOMINANT = 0.8


def settled_labels(indexes: Sequence[Index], source: str, from_cells: bool) -> list[Index]:
    """A column of a spreadsheet's "3.0" or "3,0" becomes "3", and -1 becomes no label."""
    labels = {label for index in indexes for label in index.counts("label")}
    meaning: dict[str, str | None] = {label: label for label in labels}
    if from_cells:
        _refuse_lists(labels, source)
        if all(re.fullmatch(r"-?\d+([.,]0{1,2})?", label) for label in labels):
            meaning = {label: re.split("[.,]", label)[0] for label in labels}
    negative = {name for name in meaning.values() if name and re.fullmatch(r"-\d+", name)}
    if set(meaning.values()) == {"-1", "1"}:
        tell(f"note: the only labels of {source} are -1 and 1, so they are read as two classes")
    elif negative == {"-1"}:
        meaning = {label: None if name == "-1" else name for label, name in meaning.items()}
        tell(f"note: the label -1 in {source} is read as no label")
    if all(label == name for label, name in meaning.items()):
        return list(indexes)
    return [index.with_column("label", mapped(index.column("label"), meaning.get)) for index in indexes]


def _refuse_lists(labels: set[str], source: str) -> None:
    """Such as "cat;dog" beside "cat". Commas and spaces occur within names too, so those need more evidence."""
    words = sorted(label for label in labels if re.search(r"\w", label))  # punctuation marks can be classes
    known = set(words)

    def made_of_others(separator: str, enough: Callable[[Iterable[bool]], bool]) -> list[str]:
        parts = {label: {part.strip() for part in re.split(separator, label)} - {""} for label in words}
        return [label for label, each in parts.items() if len(each) > 1 and enough(part in known for part in each)]

    lists = made_of_others("[;|]", any) or made_of_others(r",(?!\d+$)", all)  # "1,5" is a number
    lists = lists or [label for label in words if re.fullmatch(r"\d+( \d+)+", label)]
    if not lists and len(spaced := made_of_others(" ", all)) >= max(3, len(labels) / 10):  # more than a "hot dog"
        lists = spaced
    if lists:
        raise list_of_labels(source, lists[0])


def describe_classes(train: Index) -> None:
    counts = Counter(train.counts("label"))
    if not counts:
        return
    first = [f"{some([name])} ({counts[name]})" for name in sorted(counts)[:8]]
    more = f" and {len(counts) - 8} more" if len(counts) > 8 else ""
    unlabelled = f"; {len(train) - counts.total()} samples have none" if counts.total() < len(train) else ""
    tell(f"  classes in training: {', '.join(first)}{more}{unlabelled}")
    name, most = counts.most_common(1)[0]
    share = most / counts.total()
    if len(counts) > 1 and (share >= _DOMINANT or share > max(0.5, 2.5 / len(counts))):
        tell(f"warning: the class {quoted(name)} dominates, with {share:.0%} of the labelled training samples")
    if len(counts) > 20 and len(counts) > 0.9 * counts.total():
        tell("warning: nearly every sample has a class of its own. If these are not classes, add --labels none")
    first_label: dict[str, str | None] = {}
    for sample in train.take(train.may_repeat()):
        if first_label.setdefault(sample.title, sample.label) != sample.label:
            tell(f"warning: {sample.title} is listed with several labels, and counts as one sample of each")
            break
