"""A YAML file of settings, read as text: nothing in it is built, expanded or evaluated."""

import difflib
import io
import re
from collections.abc import Collection
from pathlib import Path

import yaml

from ._messages import quoted
from ._text import TextFile
from .errors import UsageError
from .logs import say

_MAX_BYTES = 1 << 16
_HOW = "Write one `name: value` a line."


def read_settings(path: Path, names: Collection[str]) -> dict[str, str | list[str]]:
    """`names` are the settings that there are, which a title must not resemble."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {_MAX_BYTES >> 10} kB for settings. Is it a manifest?")
    text = "".join(TextFile(path, lambda: io.BytesIO(data)).lines()).expandtabs(2).replace("\xa0", " ")
    text = _without_title(path, re.sub(r"(?m)^(-*\w[\w-]*(?: [\w-]+){0,3}) *= *", r"\1: ", text), names)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > 2:
                raise UsageError(f"{path} has a nested block or list. {_HOW}")
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" near line {mark.line + 1}" if mark else ""
        raise UsageError(f"{path} is not valid YAML{where}. {_HOW}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise UsageError(f"{path} holds no settings. {_HOW}")
    raw, size = {}, 0
    for key, node in root.value:
        name = _key(key.value)
        if name in raw:
            raise UsageError(f"{path} sets {quoted(name)} twice. Remove one.")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UsageError(f"{path}: {quoted(name)} must be a value or a flat list, not a nested block.")
        if (size := size + sum(len(item.value) + 1 for item in items)) > _MAX_BYTES:
            raise UsageError(f"{path} expands past the limit of {_MAX_BYTES >> 10} kB. Remove its aliases.")
        raw[name] = node.value if isinstance(node, yaml.ScalarNode) else [item.value for item in items]
    return raw


def _key(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lstrip("-").lower())


def _without_title(path: Path, text: str, names: Collection[str]) -> str:
    first = re.match(r"\s*(\w[^:\n]*)\n", text)
    if not first or ":" not in text:
        return text
    line = first[1].strip()
    words = line.split()
    like_a_name = any(difflib.get_close_matches(_key(" ".join(words[:n])), names, cutoff=0.8) for n in (1, 2))
    like_a_value = re.fullmatch(r"(?i)\d*[.,]\d+|[\d.]+e-?\d+|true|false", words[-1])
    like_code = "=" in line or "_" in words[0] or (line[0].islower() and len(words) <= 3 and line[-1].isdigit())
    if like_code or (len(words) <= 3 and (like_a_name or like_a_value)):
        raise UsageError(f"{path} is not valid YAML: {quoted(line)} lacks a colon. {_HOW} A title can start with #.")
    say(f"note: {path} starts with {quoted(line)}, which is read as a title")
    return "\n" * first[0].count("\n") + text[first.end() :]
