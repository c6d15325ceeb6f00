"""The usual names of a table's columns."""

import re
from collections.abc import Sequence
from functools import lru_cache

_FILES = ("file_name", "filename", "file", "path", "file_path", "filepath")
_VIDEOS = ("video_path", "video", "clip", "source")
FILE_NAMES = {
    "picture": (*_FILES, "image_path", "image", "img", "source"),
    "video": (*_FILES, *_VIDEOS),
    "sound": (*_FILES, "audio_filepath", "audio_path", "audio", "wav", *_VIDEOS),
}
TEXT_NAMES = ("text", "target", "transcription", "transcript", "sentence", "normalized_text", "txt", "normalized_txt")
LABEL_NAMES = ("label", "class", "class_name", "category", "labels", "cls", "fine_label")
SPLIT_NAMES = ("split", "set", "subset", "partition", "splits", "data_split", "split_name", "usage", "phase", "fold")
LANGUAGE_NAMES = ("language", "lang", "locale", "text_language", "language_code")
CHANNEL_NAMES = ("channel_selector", "channel", "channel_id", "channel_index", "channel_number", "chan")


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip("\ufeff\u200b").lower())


def find_column(wanted: Sequence[str], header: Sequence[str]) -> str | None:
    by_key = {column_key(name): name for name in header}
    return next((by_key[key] for key in map(column_key, wanted) if key in by_key), None)
