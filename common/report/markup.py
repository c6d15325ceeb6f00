"""What a script adds to the report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """A section of the report. A `body` that is a plain string is shown as text."""

    title: str
    caption: str
    body: str
