"""From what the user names with --data to utterances, one at a time: a corpus may be too large for a list."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..config import RunConfig
from ..data._columns import TEXT_NAMES
from ..data._reading import Reading
from ..data._spans import part_of_file
from ..data.samples import Sample
from ..media.sound import AUDIO_EXTENSIONS
from ._corpora import stream_corpus


@dataclass(slots=True)
class Utterance:
    sample: Sample
    seconds: float = math.nan  # as stated
    span: tuple[float, float] | None = None  # if it is only a part of the file
    problem: str | None = None  # why it cannot be used, if that is already known

    @property
    def file(self) -> str:
        return self.sample.file + part_of_file(self.span, self.sample.channel)


def read_utterances(
    source: str,
    file_column: str | None = None,
    text_column: str | None = None,
    transcribed: bool = True,
    *,
    cfg: RunConfig | None = None,
) -> Iterator[Utterance]:
    """`cfg` adds the other flags that say how to read data."""
    texts: Sequence[str] = [text_column] if text_column else TEXT_NAMES
    if not cfg:
        reading = Reading(AUDIO_EXTENSIONS, file_column, text_columns=texts if transcribed else (), labels="none")
    elif not transcribed:
        reading = Reading.for_predicting(cfg, AUDIO_EXTENSIONS)
    else:
        reading = Reading.for_run(cfg, AUDIO_EXTENSIONS, text_columns=texts, label_column=None, labels="none")
        if source == cfg.val_data != cfg.data:
            reading.split_column = reading.group_column = None
    for sample, problem in stream_corpus(source, reading):
        yield Utterance(sample, sample.seconds or math.nan, sample.span, problem)
    reading.show(source)
    reading.check_flags(source)
