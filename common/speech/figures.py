"""The report's figure for speech."""

from collections.abc import Sequence

from markupsafe import Markup

from ..report._html import table, tag
from ..report.markup import Figure
from ._comparing import Languages, as_words, comparable

_MOST_TRANSCRIPTS = 20


def transcripts(
    files: Sequence[str], references: Sequence[str], predictions: Sequence[str], language: Languages = None
) -> Figure:
    import jiwer

    references, predictions = comparable(references, predictions, language)
    words = jiwer.process_words(as_words(references), as_words(predictions))
    rows = []
    for file, said, heard, chunks in zip(files, words.references, words.hypotheses, words.alignments, strict=True):
        errors, parts = 0, list[str]()
        for chunk in chunks:
            old, new = said[chunk.ref_start_idx : chunk.ref_end_idx], heard[chunk.hyp_start_idx : chunk.hyp_end_idx]
            if chunk.type == "equal":
                parts.append(" ".join(old))
            else:
                errors += max(len(old), len(new))
                parts += [tag(kind, " ".join(text)) for kind, text in [("del", old), ("ins", new)] if text]
        if errors:
            rows.append((errors / max(1, len(said)), [file, f"{errors} in {len(said)}", Markup(" ").join(parts)]))
    worst = [cells for _, cells in sorted(rows, key=lambda row: -row[0])[:_MOST_TRANSCRIPTS]]
    caption = f"{len(rows)} of {len(files)} validation transcripts have errors. "
    caption += "Struck-out words are in the reference only, underlined ones in the model's text only."
    return Figure("Worst transcripts", caption, table(["file", "word errors", "text"], worst) if worst else "")
