"""Where a classifier or a probe fails: classes.csv, mistakes.csv, and their sections of the report."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from common.run import Run
from common.run.report import Figure, table, tag
from readers.layout import folder_of, shared_folders
from readers.samples import Sample
from recipes.vision import figures

_MOST_CLASSES, _MOST_PHOTOS = 100, 24  # in the report. The files have all


class Kind(NamedTuple):
    """What the samples are called, and how the report shows one above a caption."""

    noun: str = "pictures"
    thumbnail: Callable[[Sample, str], str] = figures.thumbnail


PICTURES = Kind()


class Guess(NamedTuple):
    sample: Sample
    label: str
    predicted: str
    confidence: float


class ClassScore(NamedTuple):
    label: str
    samples: int
    precision: float | None  # None if it was never predicted
    recall: float | None  # None if it has no samples


def show(
    run: Run,
    classes: Sequence[str],
    samples: Sequence[Sample],
    index: Tensor,
    predicted: Tensor,
    confidence: Tensor,
    note: str = "",
    kind: Kind = PICTURES,
) -> None:
    """On all ranks: the `samples` at `index` were given the `predicted` ones of `classes`.

    A sample without a label is left out, and a label that `classes` lacks is a mistake. `note` is for the report.
    """
    guesses = []
    for position, number, probability in zip(index.tolist(), predicted.tolist(), confidence.tolist(), strict=True):
        sample = samples[position]
        if sample.label is not None:
            guesses.append(Guess(sample, sample.label, classes[number], probability))
    if not guesses:
        return
    labels = [*classes, *sorted({guess.label for guess in guesses}.difference(classes))]
    scores = _class_scores(labels, guesses)
    wrong = sorted((guess for guess in guesses if guess.label != guess.predicted), key=lambda guess: -guess.confidence)
    run.tabulate("classes.csv", scores)
    run.tabulate("mistakes.csv", [(each.sample.file, each.label, each.predicted, each.confidence) for each in wrong])

    folders = {folder_of(guess.sample.file.replace(os.sep, "/")) for guess in guesses}
    source = "/".join(shared_folders(folders)) or "several places"
    summary = f"{len(wrong)} mistakes among {len(guesses)} {kind.noun} from {source}. {note}".strip()
    run.illustrate(lambda: _class_table(scores, summary, kind))
    run.illustrate(lambda: _photos(wrong, kind))
    run.illustrate(lambda: _confusion(labels, guesses))


def _class_scores(labels: Sequence[str], guesses: Sequence[Guess]) -> list[ClassScore]:
    true, predicted = Counter(guess.label for guess in guesses), Counter(guess.predicted for guess in guesses)
    right = Counter(guess.label for guess in guesses if guess.label == guess.predicted)
    scores = []
    for label in labels:
        precision = right[label] / predicted[label] if predicted[label] else None
        recall = right[label] / true[label] if true[label] else None
        scores.append(ClassScore(label, true[label], precision, recall))
    return scores


def _class_table(scores: Sequence[ClassScore], summary: str, kind: Kind) -> Figure:
    worst_first = sorted(scores, key=lambda score: (not score.samples, score.recall or 0))
    rows = []
    for label, samples, *shares in worst_first[:_MOST_CLASSES]:
        rows.append([label, samples, *("" if share is None else f"{share:.3f}" for share in shares)])
    caption = f"{summary} The lowest recall comes first."
    if len(scores) > _MOST_CLASSES:
        caption += f" These are {_MOST_CLASSES} of the {len(scores)} classes in classes.csv."
    return Figure("Classes", caption, table(["class", kind.noun, "precision", "recall"], rows, "numbers"))


def _photos(wrong: Sequence[Guess], kind: Kind) -> Figure:
    photos = []
    for guess in wrong[:_MOST_PHOTOS]:
        caption = f"{guess.label}, taken for {guess.predicted} ({guess.confidence:.2f})"
        photos.append(tag("div", kind.thumbnail(guess.sample, caption)))
    caption = "A wrong label often shows up here. Hover for a file's name; mistakes.csv lists all."
    return Figure("Most confident mistakes", caption, tag("div", *photos, class_="photos") if photos else "")


def _confusion(labels: Sequence[str], guesses: Sequence[Guess]) -> Figure:
    numbers = {label: number for number, label in enumerate(labels)}
    true, predicted = torch.tensor([[numbers[guess.label], numbers[guess.predicted]] for guess in guesses]).T
    return figures.confusion(labels, true, predicted)
