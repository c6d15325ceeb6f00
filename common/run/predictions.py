"""A folder's predictions, which are replaced as a whole: they are complete and of one model, or absent.

    .plainloop.partial-RUN/        what a launch is writing
    .plainloop.arriving/           the same, once it is complete. From here on, any later launch finishes the move
    .plainloop.leaving/            the set before it, on its way out
    earlier_predictions/N-SOURCE/  that set, unless it was of the same source and run, and nobody has changed it

predictions.csv leaves first and arrives last, so all that it names is there whenever it is.
"""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from common.checkpoint import json_digest
from common.errors import UsageError
from common.files import replacing, sync, write_json
from common.logs import say
from common.owned import PREDICTIONS_MARK, predictions_mark, within

TABLE = "predictions.csv"
EARLIER = "earlier_predictions"


class Predictions:
    """Those that the run in `run` makes for `source`, on their way into `folder`. Only rank 0 calls its methods."""

    def __init__(self, folder: Path, run: Path, source: str) -> None:
        self.folder = folder
        self.in_the_run = folder.resolve() == run.resolve()
        self._of = {"run": str(run.resolve()), "source": os.path.realpath(source) if os.path.exists(source) else source}
        self.partial = folder.absolute() / f".plainloop.partial-{json_digest(self._of['run'])[:8]}"
        self._arriving, self._leaving = folder / ".plainloop.arriving", folder / ".plainloop.leaving"
        self._created: list[Path] = []

    def open(self) -> None:
        self._created = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        try:
            if self._arriving.exists():
                self._move_in()
            self.refuse_foreign(["predictions.csv", "embeddings.npy", *([] if self.in_the_run else ["skipped.csv"])])
            shutil.rmtree(self.partial, ignore_errors=True)
            self.partial.mkdir(parents=True)
        except OSError as error:
            raise UsageError(f"cannot write to {self.folder}: {error.strerror}. Choose another --predict_to.") from None

    def refuse_foreign(self, names: Sequence[str]) -> None:
        ours = self._present()
        if taken := [name for name in names if name not in ours and _holds_anything(self.folder / name)]:
            raise UsageError(f"{self.folder} holds {', '.join(taken)} of its own. Choose another --predict_to.")

    def _present(self) -> list[str]:
        """The names in the set that is there now. A run's skipped.csv belongs to its training too, and so stays."""
        if self.in_the_run:
            return [name for name in predictions_mark(within(self.folder))["names"] if name != "skipped.csv"]
        return predictions_mark(within(self.folder))["names"] if (self.folder / PREDICTIONS_MARK).exists() else []

    def close(self) -> None:
        """Unless they were published, nothing is left of this launch."""
        shutil.rmtree(self.partial, ignore_errors=True)
        for path in self._created:
            with suppress(OSError):
                path.rmdir()

    def publish(self) -> None:
        names = sorted(os.listdir(self.partial))
        if not names:
            return
        _repoint(self.partial, self.partial, self.folder.absolute())
        for path in self.partial.iterdir():
            sync(path)
        mark = {"names": names, "of": self._of, "at": str(self.folder.absolute()), "stamp": _stamp(self.partial)}
        write_json(self.partial / PREDICTIONS_MARK, mark)
        self.partial.rename(self._arriving)
        self._move_in()
        say(f"wrote {', '.join(names)} to {self.folder}")

    def _move_in(self) -> None:
        """It can be repeated after a kill at any point."""
        if (self._arriving / PREDICTIONS_MARK).exists():
            self._move_out()
            (self._arriving / PREDICTIONS_MARK).replace(self.folder / PREDICTIONS_MARK)
        for name in sorted(predictions_mark(within(self.folder))["names"], key=lambda name: name == TABLE):
            if (self._arriving / name).exists():
                (self._arriving / name).rename(self.folder / name)
        sync(self.folder)
        shutil.rmtree(self._arriving)

    def _move_out(self) -> None:
        old, new = (predictions_mark(within(folder)) for folder in (self.folder, self._arriving))
        self._leaving.mkdir(exist_ok=True)
        for name in sorted({*self._present(), *new["names"]}, key=lambda name: (name != TABLE, name)):
            if os.path.lexists(self.folder / name):
                (self.folder / name).rename(self._leaving / name)
        stamp = _stamp(self._leaving)
        if stamp is None or (old.get("of"), old.get("stamp")) == (new["of"], stamp):
            shutil.rmtree(self._arriving / ".replaced", ignore_errors=True)
            self._leaving.rename(self._arriving / ".replaced")
            return
        source = re.sub(r"[^\w.-]", "_", Path(old.get("of", {}).get("source", "")).name)[:40].strip(".")
        (self.folder / EARLIER).mkdir(exist_ok=True)
        numbers = [int(match[0]) for name in os.listdir(self.folder / EARLIER) if (match := re.match("[0-9]+", name))]
        aside = self.folder / EARLIER / f"{max(numbers, default=0) + 1}-{source}".rstrip("-")
        _repoint(self._leaving, Path(old.get("at", self.folder.absolute())), aside.absolute())
        names = sorted(name for name in os.listdir(self._leaving) if not name.startswith("."))
        write_json(self._leaving / PREDICTIONS_MARK, {"names": names, "of": old.get("of", {})})
        self._leaving.rename(aside)
        say(f"note: the predictions that were in {self.folder} are kept in {aside}")


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def _stamp(folder: Path) -> str | None:
    """It changes if any file is added or edited, and not if the folder is renamed. An empty folder has none."""
    files = sorted(path for path in folder.rglob("*") if not path.is_dir())
    stamps = [[str(path.relative_to(folder)), path.lstat().st_size, path.lstat().st_mtime_ns] for path in files]
    return json_digest(stamps) if stamps else None


def _repoint(folder: Path, old: Path, new: Path) -> None:
    """In the table of `folder`, the paths of its masks or subtitles, which are about to move."""
    moved = [path.name for path in folder.iterdir() if path.is_dir()]
    if moved and (folder / TABLE).is_file():
        content = (folder / TABLE).read_bytes()
        for name in moved:
            before, after = (f"{place / name}{os.sep}".replace('"', '""') for place in (old, new))
            content = content.replace(os.fsencode(before), os.fsencode(after))
        with replacing(folder / TABLE) as temporary:
            temporary.write_bytes(content)
