"""Figures for `Run.illustrate` that set predictions against the truth."""

from collections.abc import Sequence

import torch
from markupsafe import Markup
from torch import Tensor

from .charts import _chart
from .markup import Figure, _table, _tag

_MOST_CLASSES, _MOST_POINTS, _MOST_TRANSCRIPTS = 25, 2000, 20


def confusion(classes: Sequence[str], true: Tensor, predicted: Tensor) -> Figure:
    """Rows whose `true` class is -1 are left out."""
    true, predicted = true[true >= 0], predicted[true >= 0]
    wrong = torch.cat([true[true != predicted], predicted[true != predicted]])
    shown = wrong.bincount(minlength=len(classes)).argsort(descending=True, stable=True)[:_MOST_CLASSES].sort().values
    rows = []
    for row in shown.tolist():
        counts = predicted[true == row].bincount(minlength=len(classes))
        cells = []
        for count in counts[shown].tolist():
            share = count / max(1, int(counts.sum()))
            style = f"background:rgba(0,114,178,{share**0.7:.2f});color:{'#fff' if share > 0.55 else 'inherit'}"
            cells.append(_tag("b", count or Markup("&nbsp;"), style=style))
        rows.append([classes[row], *cells])
    some = f" These are the {_MOST_CLASSES} most confused of {len(classes)} classes." * (len(classes) > _MOST_CLASSES)
    caption = f"Validation pictures by their true class (rows) and the predicted one (columns).{some}"
    return Figure("Confusion matrix", caption, _table(["", *(classes[i] for i in shown.tolist())], rows, "matrix"))


def ratings(true: Sequence[float], predicted: Sequence[float]) -> Figure:
    points = list(zip(true, predicted, strict=True))[:: 1 + len(true) // _MOST_POINTS]
    chart = _chart("predicted (up) against true (across)", {"true, predicted": points}, lines=False)
    body = _tag("div", chart, style="max-width:560px")
    return Figure("Predicted and true quality", "One point for each rated validation picture.", body)


def transcripts(files: Sequence[str], references: Sequence[str], predictions: Sequence[str]) -> Figure:
    import jiwer

    from ..speech.scores import normalise

    words = jiwer.process_words(list(map(normalise, references)), list(map(normalise, predictions)))
    rows = []
    for file, said, heard, chunks in zip(files, words.references, words.hypotheses, words.alignments, strict=True):
        errors, parts = 0, list[str]()
        for chunk in chunks:
            old, new = said[chunk.ref_start_idx : chunk.ref_end_idx], heard[chunk.hyp_start_idx : chunk.hyp_end_idx]
            if chunk.type == "equal":
                parts.append(" ".join(old))
            else:
                errors += max(len(old), len(new))
                parts += [_tag(kind, " ".join(text)) for kind, text in [("del", old), ("ins", new)] if text]
        if errors:
            rows.append((errors / max(1, len(said)), [file, f"{errors} in {len(said)}", Markup(" ").join(parts)]))
    worst = [cells for _, cells in sorted(rows, key=lambda row: -row[0])[:_MOST_TRANSCRIPTS]]
    caption = f"{len(rows)} of {len(files)} validation transcripts have errors. "
    caption += "Struck-out words are in the reference only, underlined ones in the model's text only."
    return Figure("Worst transcripts", caption, _table(["file", "word errors", "text"], worst) if worst else "")
