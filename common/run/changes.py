"""What a resume must match, and the changes that --accept_changes lets through."""

import hashlib
import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from common.config import RunConfig, differences, marked
from common.data import READING_VERSION, Difference, Ledger, Splits
from common.errors import UsageError, for_shell, some
from common.logs import say
from common.ranks import gather_objects, main_only, rank

_CORRECTED = (
    "If the data itself is unchanged, its reading was corrected: the release that began this run misread some "
    "layouts, and --list_data FILE shows what is understood now."
)
_BOOKKEEPING = ("reading", "labels as numbers")  # facts that only help to compare the others
_OUTPUTS = ("class names", "classes or ignored values")  # facts about data on which the model's last layer depends
_DATA = ("the training data", "the validation data")
_TEST = "the test data"
_NAMED_UP_TO = 1_000_000  # samples; naming the files that differ sends two ranks' lists to all


class Changes:
    """Every rank calls its checks. `saved` is the manifest of the checkpoint that is resumed, or empty."""

    def __init__(self, cfg: RunConfig, saved: Mapping[str, Any]) -> None:
        self._cfg, self._saved, self._step = cfg, saved, saved.get("step", 0)
        self._ledger: Ledger | None = None  # if the data can list its samples
        self._script = _script_digest(cfg)
        self.data: Splits | None = None  # once it is expected
        self.facts: dict[str, Mapping[str, Any]] = {}
        self.saved_facts: Mapping[str, Mapping[str, Any]] = saved.get("facts", {})
        self.listed: list[dict[str, Any]] = list(saved.get("changes", []))  # the run's, this launch's among them
        self.samples: Difference | None = None  # if other data was accepted

    def records(self) -> dict[str, Any]:
        return {"facts": self.facts, "changes": self.listed, "script": self._script}

    def check_settings(self) -> None:
        found = differences(self._cfg, self._saved["settings"])
        adjustable = marked(type(self._cfg), "adjustable")
        if fixed := [text for name, text in found.items() if name not in adjustable]:
            self._refuse(fixed, more=f" Its own settings are in {Path(self._cfg.output_dir, 'config.yaml')}.")
        if found and not self._cfg.accept_changes:
            self._refuse(list(found.values()), acceptable=True)
        for text in found.values():
            self.note("setting", text)
        if self._saved.get("script") not in (None, self._script):
            say(f"note: the script was edited after step {self._step}, so the run may not go on as it would have")

    def expect(self, subject: str, facts: Mapping[str, Any]) -> None:
        if found := self._differing(subject, facts):
            self._refuse(found, cause=_CORRECTED if read_differently(self.saved_facts.get(subject, {})) else "")

    def _differing(self, subject: str, facts: Mapping[str, Any]) -> list[str]:
        self.facts[subject] = facts
        if subject in (*_DATA, _TEST):
            self._compare_ranks(subject, facts)
        return _changed_facts(subject, self.saved_facts.get(subject), facts) if self._saved else []

    def _compare_ranks(self, subject: str, facts: Mapping[str, Any]) -> None:
        first, *others = gather_objects(dict(facts))
        for number, other in enumerate(others, 1):
            found = _changed_facts(subject, first, other)
            if not found:
                continue
            text = "; ".join(found).replace(" had ", " has ").replace(", now ", " on one, and on the other ")
            if self._ledger and first.get("files", 0) <= _NAMED_UP_TO:
                tables = gather_objects(self._ledger.entries() if rank() in (0, number) else None)
                text += f" ({self._ledger.compare(tables[0], tables[number]).named})"
            raise UsageError(f"process 0 and process {number} see different data: {text}. Make the copies equal.")

    def expect_data(self, data: Splits) -> None:
        """Other data is accepted only if the ledger shows that the model still fits, and that nothing has leaked."""
        self.data = data
        self._ledger = data.ledger() if hasattr(data, "ledger") else None
        now = dict(zip(_DATA, data.fingerprints(), strict=True))
        test = data.facts_about_test() if hasattr(data, "facts_about_test") else {}
        if any(gather_objects(bool(test))):
            now[_TEST] = test or {"files": 0}
        if self._saved and (_TEST in now) != (_TEST in self.saved_facts):
            change = "is new" if _TEST in now else "is missing"
            self._refuse([f"{_TEST} {change}"], cause="The verdict needs the split that was scored at step 0.")
        found = {subject: self._differing(subject, facts) for subject, facts in now.items()}
        texts = [text for each in found.values() for text in each]
        if not texts:
            return
        if any(read_differently(self.saved_facts.get(subject, {})) for subject in _DATA):
            self._refuse(texts, cause=_CORRECTED)
        difference = self._compare()
        if not difference:
            unknown = "It has no list of its earlier files, which one launch on those would write."
            self._refuse(texts, cause=unknown if self._ledger and self._cfg.accept_changes else "")
        texts = [f"{'; '.join(texts)} ({difference.named})"]
        before, train = self.saved_facts[_DATA[0]], now[_DATA[0]]
        if any(name in before and before[name] != train.get(name) for name in _OUTPUTS):
            self._refuse(texts, cause="The model was built for its earlier classes.")
        if difference.leaked:
            self._refuse(texts, cause=f"It would train on what was held out: {some(difference.leaked, 3, 70)}.")
        if not self._cfg.accept_changes:
            self._refuse(texts, acceptable=True)
        self.samples = difference
        kind = "test data" if found.get(_TEST) else "data"
        self.note("validation data" if found[_DATA[1]] else kind, texts[0])

    @main_only
    def _compare(self) -> Difference | None:
        if not self._ledger:
            return None
        before = self._ledger.read(Path(self._cfg.output_dir), self._step)
        return None if before is None else self._ledger.compare(before, self._ledger.entries())

    def check_length(self, total_steps: int) -> None:
        """An epoch of less data is shorter, and so may the run be."""
        before = self._saved.get("total_steps", 0)
        if total_steps < (self._step if self.samples else before):
            self._refuse([f"--epochs and --max_steps gave {before} steps, now only {total_steps}"])

    def refuse_missing_inputs(self) -> None:
        if missing := sorted(self.saved_facts.keys() - self.facts.keys()):
            self._refuse([f"{subject} is missing" for subject in missing])

    def note(self, kind: str, text: str) -> None:
        self.listed.append({"step": self._step, "kind": kind, "text": text})

    def _refuse(self, changes: list[str], cause: str = "", acceptable: bool = False, more: str = "") -> NoReturn:
        remedy = "Undo that, add --accept_changes to go on with it, or use" if acceptable else "Undo that, or use"
        if cause:
            remedy = f"{cause} {'Use' if cause == _CORRECTED else remedy}"
        elif self._cfg.accept_changes:
            remedy = f"--accept_changes does not cover this. {remedy}"
        raise UsageError(
            f"{self._cfg.output_dir} holds a different run: {'; '.join(changes)}. "
            f"{remedy} a new --output_dir (--init_from {for_shell(self._cfg.output_dir)} keeps the weights).{more}"
        )

    def announce(self, rewound: Mapping[str, Any] | None) -> None:
        """`rewound` is the run's latest rewind, which its checkpoint may predate."""
        known = len(self._saved.get("changes", []))
        if rewound and rewound not in self.listed:
            self.listed.insert(known, dict(rewound))
        for change in self.listed[known:]:
            say(f"note: at step {change['step']}, {change['text']}")

    @main_only
    def write_ledger(self, run: Path) -> None:
        if self._ledger:
            self._ledger.write(run, self._step, bool(self._saved), self._cfg.val_share, self.samples)


def _script_digest(cfg: RunConfig) -> str | None:
    """Of the file that defines the settings, whatever its line ends."""
    try:
        text = Path(inspect.getfile(type(cfg))).read_bytes()
    except (OSError, TypeError):  # a notebook has no such file
        return None
    return None if type(cfg) is RunConfig else hashlib.sha256(b"\n".join(text.splitlines())).hexdigest()[:16]


# Facts: counts, digests and measurements that describe an input


def read_differently(facts: Mapping[str, Any]) -> bool:
    """Whether these are facts about data, from a release that read it in an earlier way."""
    return "file names or order" in facts and facts.get("reading", 1) < READING_VERSION


def _changed_facts(subject: str, before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> list[str]:
    if before is None:
        return [f"{subject} is new"]
    excused = set(_BOOKKEEPING)
    if read_differently(before):  # which spelled 1.0 as 1, and took a lone `images` folder for a class
        if "labels" in before and before["labels"] == now.get("labels as numbers"):
            excused.add("labels")
        if before.get("classes") == 1 and now.get("classes") == 0:
            excused.update(["labels", "classes"])
    changed = [name for name in now if name in before and name not in excused and not _same(before[name], now[name])]
    # Counts say the most, so they come alone. Digests and measurements can only say what differs.
    counts = [f"{subject} had {before[name]} {name}, now {now[name]}" for name in changed if isinstance(now[name], int)]
    return counts or [f"{subject} has different {name}" for name in changed[:1]]


def _same(before: Any, now: Any) -> bool:
    if isinstance(now, list) and isinstance(before, list):
        return len(before) == len(now) and all(map(_same, before, now))
    if isinstance(now, float):  # measured, perhaps on other hardware
        return math.isclose(before, now, rel_tol=1e-2, abs_tol=1e-2)
    return bool(before == now)
