"""Settings as one typed dataclass: defaults < the script's choices < a stored run's < YAML file < flags."""

import argparse
import dataclasses
import difflib
import io
import math
import os
import re
import textwrap
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml

from common.checkpoint import Checkpoint, stored_settings
from common.errors import UsageError, clipped, for_shell, quoted
from common.exports import find_start, is_model_folder, read_config
from common.files import TextFile
from common.launcher import accumulation_steps
from common.logins import take_login
from common.logs import say
from common.owned import read_results

PACKAGED = Path(__file__).parent.parent / "configs"  # found from here, because a script may be copied anywhere alone

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NOTHING = ("", "~", "null", "none")
_MAX_BYTES = 1 << 16  # of a YAML file
_SEVERAL_TIMES = "(default: a fifth of the run, and at most 500)"
_HOW = "Write one `name: value` a line."


def setting(
    default: Any,
    help: str,
    *,
    group: str = "",
    low: float | None = None,
    high: float | None = None,
    was: Any = dataclasses.MISSING,
    harmless: bool = False,
    adjustable: bool = False,
    per_machine: bool = False,
    per_launch: bool = False,
    export: bool = False,
    converts: str = "",
    path: bool = False,
    model: bool = False,
) -> Any:
    """Declare a field. A resume is refused if its value has changed, unless one of the marks says otherwise.

    group       a heading in --help, for this field and those that follow it
    low, high   inclusive bounds
    was         its value in runs and exports that were stored without it, if that is not the default
    harmless    it may change on a resume
    adjustable  it may change with --accept_changes: no tensor's shape and no epoch's length depends on it
    per_machine it is harmless, and a resume does not take it from the stored run
    per_launch  it describes one launch rather than the run, so config.yaml leaves it out
    export      it affects only what is written at the end, so a change exports a finished run again
    converts    the file in model/ that it makes of the export. Given alone for a finished run, nothing trains
    path        one that exists is made absolute, so that the run's config.yaml works from any folder
    model       likewise, unless it is a bare name that only happens to be a folder's too
    """
    per_launch = per_launch or bool(converts)
    metadata = {
        "help": help,
        "group": group,
        "low": low,
        "high": high,
        "was": default if was is dataclasses.MISSING else was,
        "harmless": harmless or per_machine or per_launch or export,
        "per_machine": per_machine,
        "adjustable": adjustable,
        "per_launch": per_launch,
        "export": export,
        "converts": converts,
        "path": path,
        "model": model,
    }
    return dataclasses.field(default_factory=lambda: copy(default), metadata=metadata)


@dataclass
class RunConfig:
    """The flags of every script. A script's own dataclass adds to these, and may declare them again."""

    # Sources count as harmless because their content is compared instead: data may move between machines.
    data: str | None = setting(
        None,
        "Folder, manifest, shards, s3://... or Hub id. Without it: the demo",
        group="Data",
        harmless=True,
        path=True,
    )
    val_data: str | None = setting(None, "Validation source, if --data has none", harmless=True, path=True)
    val_share: float = setting(0.1, "Share held out when there is no validation split", low=0.001, high=0.5)
    hold_out: Literal["groups", "files"] = setting(
        "groups", "files: divide without looking for copies, speakers or a video's frames", was="files"
    )
    test_split: Literal["verdict", "val"] = setting(
        "verdict", "val: without a validation split, the test split serves as one", was="val"
    )
    file_column: str | None = setting(None, "Column with the files, if it has an unusual name", harmless=True)
    label_column: str | None = setting(None, "Column with the labels, if it has an unusual name", harmless=True)
    split_column: str | None = setting(None, "Column with the splits, if it has an unusual name", harmless=True)
    group_column: str | None = setting(None, "Column, such as speaker, that no held-out share divides", harmless=True)
    rating_column: str | None = setting(None, "Column with the ratings, where they are used", harmless=True)
    files_dir: str | None = setting(None, "Where a manifest's files lie", harmless=True, path=True)
    labels: Literal["auto", "none", "folders"] = setting(
        "auto", "none: folder names are not classes; folders: they are, whatever they look like", harmless=True
    )
    splits: Literal["auto", "folders", "none"] = setting(
        "auto", "folders: folder names are splits; none: no folder, list or column is taken for one", harmless=True
    )
    no_label: str | None = setting("auto", "The label that means none; auto: -1, unless it is a class", harmless=True)
    encoding: str | None = setting(None, "Of text files that are not UTF-8, such as cp1252", harmless=True)
    max_skipped: float = setting(
        0.1,
        "Stop past this share of a split's files unreadable. 1: go on with any damage",
        low=0,
        high=1,
        harmless=True,
    )
    cache_gb: float = setting(16.0, "Room in TMPDIR for remote shards and Parquet rows", low=1e-6, per_machine=True)

    epochs: int = setting(100, "Passes over the training data", group="Training", low=1, harmless=True)
    max_steps: int | None = setting(None, "Length of the run in updates, in place of --epochs", low=1, harmless=True)
    batch_size: int = setting(64, "Samples per update, over all processes", low=1)
    lr: float = setting(1e-3, "Peak learning rate", low=0, adjustable=True)
    seed: int = setting(0, "Decides initial weights, sample order, augmentation and dropout", low=0, adjustable=True)
    init_from: str | None = setting(None, "Warm start from an export or a run; not a resume", harmless=True, path=True)
    freeze: list[str] = setting([], "Whole dotted prefixes of parameters that stay fixed")

    output_dir: str = setting(
        "runs/run", "The run's folder. The same command again resumes it", group="Saving and logging", harmless=True
    )
    log_every: int = setting(20, "Updates between rows of metrics.jsonl", low=1, harmless=True)
    eval_every: int | None = setting(
        None, f"Updates between evaluations; 0: only first and last {_SEVERAL_TIMES}", low=0, harmless=True
    )
    save_every: int | None = setting(
        None, f"Updates between checkpoints; 0: only on stopping {_SEVERAL_TIMES}", low=0, harmless=True
    )
    keep: int = setting(2, "Keep the latest checkpoint and this many best others", low=1, harmless=True)
    # None is "last" too, in a run that began before there was a choice.
    export: Literal["best", "last"] | None = setting(
        "best", "The step whose weights are exported: by validation score, or the last", was=None, export=True
    )
    average_best: int | None = setting(None, "Export the mean of this many best checkpoints", low=1, export=True)
    log_with: list[str] = setting([], "Accelerate trackers, such as tensorboard or wandb", per_machine=True)

    stop_at: int | None = setting(
        None, "Save and exit on reaching this step", group="Stopping and resuming", low=1, per_launch=True
    )
    time_limit: str | None = setting(None, "Save and exit after this long: 45s, 90m, 1h30m, 2:00:00", per_launch=True)
    stop_early: bool = setting(True, "End a run whose model has collapsed", was=False, harmless=True)
    accept_changes: bool = setting(False, "Resume with other data, rates, clipping, decay or seed", per_launch=True)
    rewind: int | None = setting(None, "Go back to the checkpoint of this step, once", low=0, per_launch=True)

    grad_accum: int = setting(
        1,
        "Split each process's batch into this many parts, or as Accelerate is set to",
        group="Speed and memory",
        low=1,
        per_machine=True,
    )
    gradient_checkpointing: bool = setting(False, "Save memory by computing each block twice", per_machine=True)
    workers: int | None = setting(None, "Loader processes per rank (default: from the cores)", low=0, per_machine=True)
    compile: bool = setting(False, "Train through torch.compile", per_machine=True)
    deterministic: bool = setting(False, "On GPUs, use only kernels that repeat bit for bit", per_machine=True)

    list_data: str | None = setting(
        None, "Only list the samples, as understood, in this CSV file", group="Other actions", per_launch=True
    )
    dry_run: bool = setting(
        False, "Check the data, take a few steps, print estimates and keep nothing", per_launch=True
    )
    eval_only: bool = setting(False, "Score the run's export and print the metrics", per_launch=True)
    predict: str | None = setting(None, "Apply the run's export to this source", per_launch=True)
    predict_to: str | None = setting(None, "Where --predict writes (default: the run's folder)", per_launch=True)
    push_to_hub: str | None = setting(None, "Upload the finished model to this Hub repository", per_launch=True)
    public: bool = setting(False, "Let --push_to_hub use a public repository", per_launch=True)

    # No settings: `parse` notes these.
    config_file: ClassVar[str | None] = None  # the --config that it was given
    unset: ClassVar[frozenset[str]] = frozenset()  # what a new run on --data leaves for `choose` to set
    typed: ClassVar[frozenset[str]] = frozenset()  # the settings on its command line
    only_converts: ClassVar[bool] = False

    @property
    def action(self) -> Literal["list", "predict", "score", "convert", "train"]:
        """What this launch is to do. "convert" leaves only a flag such as --onnx to act on a finished run."""
        if self.list_data:
            return "list"
        if self.predict:
            return "predict"
        if self.eval_only:
            return "score"
        return "convert" if self.only_converts else "train"

    def check(self) -> None:
        """Reject combinations of values. A script extends this with its own."""
        if self.time_limit is not None:
            seconds(self.time_limit)
        if self.predict_to and not self.predict:
            raise UsageError("--predict_to only says where --predict writes. Add --predict SOURCE.")
        if self.list_data and (not self.data or self.eval_only or self.predict or self.dry_run or self.push_to_hub):
            raise UsageError("--list_data needs --data, and does nothing else. Run other actions apart.")
        if self.eval_only and self.predict:
            raise UsageError("--eval_only and --predict cannot be combined. Run them one after the other.")
        if (self.eval_only or self.predict) and (self.dry_run or self.push_to_hub or self.rewind is not None):
            actions = "--dry_run, --push_to_hub and --rewind"
            raise UsageError(f"{actions} do not go with --eval_only or --predict. Run them apart.")
        if (self.average_best or 0) > 1 and self.eval_every == 0:
            raise UsageError("--average_best needs scored checkpoints to choose from. Set --eval_every above 0.")
        if self.grad_accum > self.batch_size:
            raise UsageError(f"--grad_accum {self.grad_accum} exceeds --batch_size {self.batch_size}. Lower it.")


_Config = TypeVar("_Config", bound=RunConfig)


def marked(cls: type[RunConfig], mark: str) -> set[str]:
    """The settings with that mark of `setting`. One that a script declares again keeps the marks that it had."""
    bases = [base for base in cls.__mro__ if dataclasses.is_dataclass(base)]
    return {field.name for base in bases for field in dataclasses.fields(base) if field.metadata.get(mark)}


def to_dict(cfg: RunConfig) -> dict[str, Any]:
    """The settings that describe the run, as stored in config.yaml and in checkpoints."""
    left_out = marked(type(cfg), "per_launch")
    return {name: value for name, value in dataclasses.asdict(cfg).items() if name not in left_out}


def completed(cls: type[RunConfig], stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's or an export's settings, where each that is newer than those has the value that it had then."""
    earlier = {field.name: copy(field.metadata.get("was", _default(field))) for field in dataclasses.fields(cls)}
    return earlier | dict(stored)


def choose(cfg: RunConfig, values: Mapping[str, Any], why: str) -> None:
    """Give those `values` to the settings that the user has left open, and say so. Call it before `run.start`.

    Only a new run on --data has any: a resume has the choices of its first launch. `why` follows the word "for".
    """
    if "batch_size" in values:  # each process needs a sample for each of its passes
        least = int(os.environ.get("WORLD_SIZE", 1)) * cfg.grad_accum
        values = {**values, "batch_size": max(values["batch_size"], least)}
    chosen = {name: value for name, value in values.items() if name in cfg.unset and getattr(cfg, name) != value}
    if not chosen:
        return
    for name, value in chosen.items():
        setattr(cfg, name, value)
    # Spaces that do not break keep each flag on one line with its value.
    flags = " ".join(f"--{name} {_spelled(value)}".replace(" ", "\xa0") for name, value in chosen.items())
    text = textwrap.fill(
        f"chosen for {why}: {flags}", 110, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    say(text.replace("\xa0", " "))
    cfg.check()


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_spelled, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else for_shell(value)


def differences(cfg: RunConfig, saved: Mapping[str, Any]) -> dict[str, str]:
    """By setting, the changes since `saved` that would make a resumed run a different run."""
    found = {}
    saved = completed(type(cfg), saved)
    for field in dataclasses.fields(cfg):
        before, now = saved[field.name], getattr(cfg, field.name)
        if before != now and not field.metadata.get("harmless"):
            found[field.name] = f"--{field.name} was {before}, now {now}"
    return found


def interval(every: int | None, total_steps: int) -> int:
    """The updates between evaluations or checkpoints, for --eval_every or --save_every."""
    return min(500, math.ceil(total_steps / 5)) if every is None else every


def seconds(duration: str) -> float:
    """Read "45s", "90m", "1h30m", "2d" or "H:MM:SS". A bare number could mean anything, so it is refused."""
    text = duration.lower().replace(",", ".").replace(" ", "")
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    part = r"(\d+(?:\.\d+)?)(d|h|min|m|s)"
    if not re.fullmatch(f"(?:{part})+", text):
        raise UsageError(f"--time_limit {quoted(duration)} is not a duration, such as 45s, 90m, 1h30m or 2:00:00.")
    unit = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return sum(float(number) * unit[name[0]] for number, name in re.findall(part, text))


# The command line


def parse(
    cls: type[_Config],
    argv: Sequence[str] | None = None,
    *,
    demo: Path | Callable[[Mapping[str, Any]], Path] | None = None,
    description: str | None = None,
) -> _Config:
    """Build `cls` from the command line. The YAML file `demo` replaces the defaults when there is no --data.

    With several demos, `demo` is a function of the settings that were given.
    """
    flags, unknown = _parser(cls, description).parse_known_args(argv)
    if unknown:
        _reject_name(cls, unknown[0].split("=")[0], "unknown argument")
    given = vars(flags)
    file = given.pop("config", None)
    values = read_settings(cls, Path(file).expanduser()) if file else {}
    if file and Path(file).name == "config.yaml" and read_results(Path(file).expanduser().parent):
        # It is a run's own, and may predate some of the recipe's settings.
        shared = RunConfig.__dataclass_fields__
        values = {name: value for name, value in _inherited(cls, values).items() if name not in shared} | values
    values = _override(values, _typed(cls, given, "--"))
    if callable(demo):
        demo = demo(values)
    if values.get("data") is not None:
        demo = None
    folder = values.get("output_dir") or cls(**(read_settings(cls, demo) if demo else {})).output_dir
    run = Path(folder).expanduser()

    settings: dict[str, Any]
    unset = frozenset[str]()
    # A launch that only uses the export takes its other settings from the run.
    others = values.keys() - {"output_dir", "push_to_hub", "public"}
    only_uploads = values.get("push_to_hub") and not others
    converts = others <= marked(cls, "converts") and any(values[name] for name in others)
    only_converts = converts and (run / "model/config.json").is_file()
    if values.get("eval_only") or values.get("predict") or only_uploads or only_converts:
        if not (run / "config.yaml").is_file():
            raise UsageError(f"{folder} holds no run. Point --output_dir at the folder of a finished one.")
        settings = completed(cls, read_settings(cls, run / "config.yaml")) | {"output_dir": folder}
        if values.get("predict"):  # where the training files lay says nothing about these
            settings["files_dir"] = None
        settings |= values
    elif stored := _stored(cls, run, values):
        settings = _resumed(cls, stored, values) | {"output_dir": folder}
    else:
        settings = _override(read_settings(cls, demo) if demo else {}, values)
        if values.get("data") is not None:
            unset = frozenset(field.name for field in dataclasses.fields(cls) if field.name not in settings)

    cfg = cls(**settings)
    vars(cfg).update(config_file=file, only_converts=only_converts, unset=unset, typed=frozenset(given))
    cfg.check()
    return cfg if "grad_accum" in settings else _with_launchers_accumulation(cfg)


def _override(lower: Mapping[str, Any], higher: Mapping[str, Any]) -> dict[str, Any]:
    """A length in epochs also replaces one in steps."""
    return {**lower, **({"max_steps": None} if "epochs" in higher else {}), **higher}


def _stored(cls: type[RunConfig], run: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the run that this launch goes on with, if any."""
    if given.get("list_data") and "output_dir" not in given:  # what lies in the default folder is another matter
        return {}
    stored = stored_settings(run / "checkpoints", given.get("rewind"))
    if stored and (results := read_results(run)):  # exporting again, in another way, writes no checkpoint
        latest = results.get("export_settings", {})
        stored |= {name: latest.get(name) for name in marked(cls, "export") if name in stored or name in latest}
    return stored


def _inherited(cls: type[RunConfig], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run's settings, those that hold wherever it goes on."""
    names = {field.name for field in dataclasses.fields(cls)} - marked(cls, "per_launch") - marked(cls, "per_machine")
    kept = {name: value for name, value in completed(cls, stored).items() if name in names}
    return {name: take_login(value) if isinstance(value, str) else value for name, value in kept.items()}


def _resumed(cls: type[RunConfig], stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    inherited = _inherited(cls, stored)
    settings = _override(inherited, given)
    if inherited["export"] is None:  # it began under release f7f1cb1 or before
        if settings["epochs"] == inherited["epochs"] and settings["max_steps"] is None:
            settings["max_steps"] = inherited["max_steps"]  # it won over any --epochs
        if any(settings[name] != inherited[name] for name in ("epochs", "max_steps")):
            settings["export"] = given.get("export") or "best"  # training longer must not replace a better export
    return settings


def settings_of(source: str) -> dict[str, Any]:
    """Those of the run that --init_from names, or whose checkpoint or export it names. It may have none to tell."""
    start = find_start(source)
    if isinstance(start, Checkpoint):
        return start.manifest["settings"]
    if read_results(start.parent) and (start.parent / "config.yaml").is_file():
        return yaml.safe_load((start.parent / "config.yaml").read_bytes())
    return read_config(start).get("plainloop_settings", {})


def _with_launchers_accumulation(cfg: _Config) -> _Config:
    """Accelerate's setting is only a default, so it gives way where the recipe's own settings forbid it."""
    steps = accumulation_steps()
    if steps == 1:
        return cfg
    accumulating = copy(cfg)
    accumulating.grad_accum = steps
    try:
        accumulating.check()
    except UsageError as error:
        say(f"note: Accelerate's gradient_accumulation_steps does not suit this run: {error}")
        return cfg
    return accumulating


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{clipped(message, 200)}. See --help.")


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _groups(cls: type[RunConfig]) -> dict[str, list[str]]:
    """The settings under each heading of --help, the script's own first.

    A shared one that the script declares again before its first `group` stays where it was.
    """
    headings: dict[str, str] = {}
    for base in cls.__mro__:
        heading = ""
        for name in vars(base).get("__annotations__", {}):
            field = getattr(base, "__dataclass_fields__", {}).get(name)
            if field is None or field not in dataclasses.fields(base):
                continue
            heading = field.metadata.get("group") or heading
            if heading or name not in RunConfig.__dataclass_fields__:
                headings.setdefault(name, heading or "This recipe")
    return {title: [name for name in headings if headings[name] == title] for title in headings.values()}


def _parser(cls: type[RunConfig], description: str | None) -> _Parser:
    parser = _Parser(
        usage="accelerate launch %(prog)s [--config FILE] [--FLAG VALUE ...]",
        description=description,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    hints = get_type_hints(cls)
    for title, names in _groups(cls).items():
        group = parser.add_argument_group(title)
        for name in names:
            _add_flag(group, cls.__dataclass_fields__[name], hints[name])
    group = parser.add_argument_group("Settings")
    group.add_argument("--config", metavar="FILE", help="YAML file of settings; flags override it")
    group.add_argument("-h", "--help", action="help", help="Show this text")
    return parser


def _add_flag(group: Any, field: dataclasses.Field[Any], kind: Any) -> None:
    """argparse hands on text, so that flags and files are converted and checked by the same code."""
    if get_origin(kind) in (Union, types.UnionType):
        kind = get_args(kind)[0]
    options: dict[str, Any] = {"dest": field.name, "metavar": "X"}
    if kind is bool:
        options |= {"nargs": "?", "const": "true", "metavar": "true|false"}
    elif get_origin(kind) is list:
        options["nargs"] = "*"
    elif get_origin(kind) is Literal:
        options["metavar"] = "|".join(get_args(kind))
    default = _default(field)
    shown = " ".join(map(str, default)) if isinstance(default, list) else default
    text = field.metadata.get("help", "") + ("" if shown in (None, "") else f" (default: {shown})")
    group.add_argument(f"--{field.name}", help=text.replace("%", "%%"), **options)
    if "_" in field.name:
        group.add_argument(f"--{field.name.replace('_', '-')}", help=argparse.SUPPRESS, **options)


def _reject_name(cls: type[RunConfig], name: str, problem: str) -> NoReturn:
    name = clipped(name)
    close = difflib.get_close_matches(name.lstrip("-"), [field.name for field in dataclasses.fields(cls)], n=1)
    raise UsageError(f"{problem} {name}. " + (f"Did you mean --{close[0]}?" if close else "See --help."))


# YAML files


def read_settings(cls: type[RunConfig], path: Path) -> dict[str, Any]:
    """The values in a file, converted and checked."""
    names = {field.name for field in dataclasses.fields(cls)}
    raw = _read_yaml(path, names)
    if unknown := [name for name in raw if name not in names]:
        _reject_name(cls, unknown[0], f"{path}: unknown setting")
    return _typed(cls, raw, f"{path}: ")


def _read_yaml(path: Path, names: Collection[str]) -> dict[str, str | list[str]]:
    """As text: nothing is built, expanded or evaluated. A title must not resemble any of the settings' `names`."""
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
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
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
        size += sum(len(item.value) + 1 for item in items)
        if size > _MAX_BYTES:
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


# From text to values


def _typed(cls: type[RunConfig], raw: Mapping[str, Any], where: str) -> dict[str, Any]:
    hints, fields = get_type_hints(cls), {field.name: field for field in dataclasses.fields(cls)}
    values = {}
    for name, text in raw.items():
        try:
            values[name] = _convert(text, hints[name], fields[name].metadata)
        except ValueError as error:
            raise UsageError(f"{where}{name} is {quoted(text)}, but it must be {error}.") from None
    return values


def _convert(raw: str | list[str], kind: Any, rules: Mapping[str, Any]) -> Any:
    empty = isinstance(raw, str) and raw.strip().lower() in _NOTHING
    if get_origin(kind) in (Union, types.UnionType):
        return None if empty else _convert(raw, get_args(kind)[0], rules)
    if get_origin(kind) is list:
        if empty:
            return []
        if isinstance(raw, str):
            raw = [raw] if os.path.exists(raw) else re.findall(r"[^\s,;]+", raw)
        items = [part.strip() for item in raw for part in ([item] if os.path.exists(item) else item.split(";"))]
        return [_convert(item, get_args(kind)[0], rules) for item in _rejoined(items)]
    if isinstance(raw, list):
        raise ValueError("a single value")
    word = raw.strip().lower()
    if get_origin(kind) is Literal:
        for choice in get_args(kind):
            if re.sub("[-_]", "", choice) == re.sub("[-_]", "", word):
                return choice
        raise ValueError("one of " + ", ".join(get_args(kind)))
    if kind is bool:
        if word not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[word]
    if kind in (int, float):
        return _number(word, kind, rules.get("low"), rules.get("high"))
    if not word:
        raise ValueError("a name or a path")
    local = os.path.expanduser(take_login(raw))
    is_local = is_model_folder(local) if rules.get("model") else rules.get("path") and os.path.exists(local)
    return os.path.abspath(local) if is_local else local


def _rejoined(items: list[str]) -> list[str]:
    """A list was split at its commas and spaces, also inside an item such as `depths=[1, 2]`."""
    joined: list[list[str]] = []
    depth = 0
    for item in items:
        if depth <= 0:
            joined.append([])
            depth = 0
        joined[-1].append(item)
        depth += sum(map(item.count, "[({")) - sum(map(item.count, "])}"))
    if depth > 0:
        raise ValueError("a list whose brackets are all closed")
    return [",".join(part.rstrip(",") for part in parts) for parts in joined]


def _number(text: str, kind: type, low: float | None, high: float | None) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}" if kind is float else r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError("written without a thousands separator, and with a point for decimals")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or (kind is int and not value.is_integer()):
        raise ValueError("a whole number" if kind is int else "a number")
    if low is not None and value < low:
        raise ValueError(f"at least {low}")
    if high is not None and value > high:
        raise ValueError(f"at most {high}")
    if kind is int:
        return int(text) if text.isdecimal() else int(value)
    return value
