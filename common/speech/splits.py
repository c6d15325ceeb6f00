"""A corpus read from a source, and divided into training, dev and validation utterances."""

import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._messages import clipped
from ..config import RunConfig
from ..data._listing import check_listing, write_listing
from ..data._progress import progress
from ..data._saved import Listing, saved_listing
from ..data._stores import Files, located
from ..data.samples import Sample
from ..errors import UsageError
from ..logs import say
from .corpus import Corpora, Corpus
from .sources import read_utterances


def index_corpus(cfg: RunConfig, source: str, index: Path, text_column: str | None, transcribed: bool = True) -> Corpus:
    """Within a run, later launches reuse the index. Otherwise it stays in a new file beside `index`."""

    def build() -> Listing:
        utterances = read_utterances(source, text_column=text_column, transcribed=transcribed, cfg=cfg)
        own = index.with_name(f"{index.name}-{secrets.token_hex(4)}")
        corpus = Corpus.build(progress(utterances, source, " utterances"), own, transcribed)
        if transcribed:
            corpus = corpus.measured()
        if not len(corpus):
            example = next((f": {clipped(file, 200)}: {why}" for file, why in corpus.left_out.items()), "")
            needs = "It needs sound files with transcripts, in a table or in a .txt beside each. See also --files_dir."
            raise UsageError(f"{source} has no usable utterance{example}. {needs}")
        return corpus.as_listing()

    options = "speech", text_column, transcribed, source == cfg.val_data != cfg.data
    return Corpus.from_listing(saved_listing(cfg, [source], options, build))


def divide(cfg: RunConfig, corpus: Corpus, val_data: Corpus | None, dev_share: float | None) -> Corpora:
    """`val_data` is the corpus of --val_data."""
    if cfg.rating_column or cfg.labels != "auto":
        say("note: --rating_column and --labels have no effect on speech")
    train = corpus.split("train", None) or corpus
    own_val = None if train is corpus or val_data else corpus.split("val", "test")
    val = (val_data.split("val", "test") or val_data) if val_data else own_val
    if unused := len(corpus) - len(train) - len(own_val or ()):
        say(f"note: leaving out {unused} utterances that are in neither the training nor the validation split")
    # A test split is for the final score. Choosing checkpoints by it would flatter that score.
    if dev_share is None and own_val and not corpus.split("val"):
        dev_share = cfg.val_share
    if not val:
        train, val = train.hold_out_for(cfg, "val", cfg.val_share)
        say(f"note: no validation split, so {len(val)} utterances are held out (--val_share)")
    elif cfg.group_column and val.samples.counts("group").keys() & train.samples.counts("group").keys():
        say(f"warning: training and validation share values of {cfg.group_column}")
    train, dev = train.hold_out_for(cfg, "dev", dev_share) if dev_share else (train, None)
    sizes = {"training": train, "dev": dev, "validation": val}
    say("data: " + ", ".join(f"{len(c)} {name} ({c.seconds.sum() / 60:.1f} min)" for name, c in sizes.items() if c))
    return Corpora(train, dev, val)


def list_data(cfg: RunConfig, text_column: str | None, dev_share: float | None, longest: float) -> dict[str, int]:
    """For --list_data. Utterances that cannot be used, or are too long to train on, are `unused`."""
    check_listing(cfg)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        corpus = index_corpus(cfg, cfg.data or "", Path(scratch, "data"), text_column)
        val_data = index_corpus(cfg, cfg.val_data, Path(scratch, "val"), text_column) if cfg.val_data else None
        train, dev, val = divide(cfg, corpus, val_data, dev_share)
        train = train.without_longer(longest)
        unused = corpus.without(*filter(None, [train, dev, None if val_data else val]))
        unusable = corpus.left_out | val.left_out
        if problems := train.left_out | unusable:
            file, why = next(iter(problems.items()))
            say(f"warning: {len(problems)} utterances are left out, such as {clipped(file, 200)}: {why}")

        def rows() -> Iterator[tuple[Sample, str]]:
            for split, part in {"train": train, "dev": dev, "val": val, "unused": unused}.items():
                for utterance in part or ():
                    sample = located(utterance.sample)
                    sample.span, sample.seconds = utterance.span, utterance.seconds
                    yield sample, split
            yield from ((Sample(file, Files("")), "unused") for file in unusable)

        return write_listing(cfg, rows)
