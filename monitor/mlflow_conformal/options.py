"""Every option, declared once. Python keywords, flags and YAML keys are all made from these groups.

A group holds checked and parsed values, so make one from a user's input with ``validation.parse_options``.
The command line reads this module to print its help, so it imports nothing that is slow to load.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mlflow_conformal import limits, names
from mlflow_conformal.alerts import KINDS, AlertKind
from mlflow_conformal.errors import InputError

if TYPE_CHECKING:
    from mlflow_conformal.series.calendar import Calendar

_BY_REMEDY = "It must name a column of X, so add the groups to X first."


def option(
    default: Any, metavar: str | None, help: str, *, remedy: str = "", secret: bool = False, **bounds: float
) -> Any:
    """Declare an option. ``bounds`` are pydantic's, and ``remedy`` ends the message about a bad value."""
    about = {"metavar": metavar, "help": help, "remedy": remedy, "secret": secret, "bounds": bounds}
    if default is dict:
        return field(default_factory=dict, metadata=about)
    return field(default=default, metadata=about, repr=not secret)


def declared(group: Any) -> Iterator[Field[Any]]:
    """Yield each option of a group, and of the groups in it."""
    for each in fields(group):
        yield from declared(each.type) if is_dataclass(each.type) else [each]


def by_name(group: Any) -> dict[str, Any]:
    """Return the value of each option of a group, and of the groups in it."""
    values: dict[str, Any] = {}
    for each in fields(group):
        value = getattr(group, each.name)
        values |= by_name(value) if is_dataclass(each.type) else {each.name: value}
    return values


def is_required(each: Field[Any]) -> bool:
    return each.default is MISSING and each.default_factory is MISSING


def _weight() -> Any:
    return option(
        None, "COL", "How many rows each row stands for, if they are sampled; or none.", min_length=1
    )


@dataclass(frozen=True)
class ReadOptions:
    """What a source leaves open. With None, the source itself decides."""

    encoding: str | None = option(None, "NAME", "Text encoding, such as cp1252. Default: detected.")
    delimiter: str | None = option(None, "CHAR", "Column separator, or tab. Default: detected.")
    decimal: Literal[".", ","] | None = option(None, "CHAR", "Decimal mark, '.' or ','. Default: detected.")
    time_format: str | None = option(
        None, "FORMAT", "As in %d/%m/%Y; or day-first, month-first, epoch-s, epoch-ms, excel."
    )
    timezone: str | None = option(
        None, "ZONE", "Zone of times that name none, and of window edges. Default: UTC."
    )
    table: str | None = option(None, "NAME", "The table to read, when DATA is a database URL.", min_length=1)
    query: str | None = option(None, "SQL", "The SELECT to run, when DATA is a database URL.", min_length=1)

    def __post_init__(self) -> None:
        if self.table and self.query:
            raise InputError("Both table and query were given. Give one of them.")

    @property
    def zone(self) -> str:
        return self.timezone or "UTC"


@dataclass(frozen=True)
class WindowOptions:
    """How rows are cut into windows. ``window`` is None where each input is one window."""

    time: str | None = option(None, "COL", "The column that holds each row's time.")
    window: "Calendar | int | None" = option(
        None, "SIZE", "1h, 1d, 1w, 1mo or rows. Default: 1d with --time, else the whole input."
    )
    as_of: datetime | None = option(None, "TIME", "Act as if it were this time. Default: now.")
    since: datetime | Literal["open", "all"] | None = option(
        None, "WHEN", "Read from: open, all or a time. Default: open for tables and folders."
    )
    stream: str = option(names.DEFAULT_STREAM, "NAME", "Keep a separate series under this name.")
    version_column: str | None = option(None, "COL", "The column that says which version served each row.")
    weight: str | None = _weight()
    restate: bool = option(False, None, "Replace the windows that this input holds, in a new run.")
    max_silence: timedelta | None = option(None, "SPAN", "Alert when the newest row is older than this.")
    exclude: tuple[Any, ...] = option(
        (), "DAYS", "Log but do not judge DAY or DAY..DAY, with an optional =REASON; or none. Repeatable."
    )

    def __post_init__(self) -> None:
        if self.calendar and self.time is None:
            raise InputError(f"window {self.window} needs a time column. Name it with --time, or give ROWS.")
        if self.since not in (None, "all") and not self.calendar:
            raise InputError("since needs windows on the calendar. Give --time, and a --window such as 1d.")
        if self.exclude and self.time is None:
            raise InputError("exclude needs the column that holds each row's time. Name it with --time.")
        if not (self.stream.strip() and len(self.stream) <= 100):
            raise InputError(f"stream must be a name of 1 to 100 characters, got {self.stream!r}.")

    @property
    def calendar(self) -> "Calendar | None":
        return None if isinstance(self.window, int) else self.window

    @property
    def weighted(self) -> bool:
        return self.weight not in (None, names.UNWEIGHTED)

    def now(self) -> datetime:
        return self.as_of or datetime.now(UTC)


@dataclass(frozen=True)
class JoinOptions:
    """Labels that are kept apart from their rows."""

    labels: Any = option(None, "DATA", "Where the labels are, if not in DATA.", secret=True)
    labels_table: str | None = option(
        None, "NAME", "The table of labels, when --labels is a database.", min_length=1
    )
    labels_query: str | None = option(
        None, "SQL", "The SELECT for labels, when --labels is a database.", min_length=1
    )
    id: str | None = option(None, "COL", "The column that joins labels to rows.")
    label_time: str | None = option(None, "COL", "When each label was given; an id's latest counts.")

    def __post_init__(self) -> None:
        if self.labels is not None and self.id is None:
            raise InputError("labels needs the column that joins them to the rows. Name it with --id.")
        for name in ("label_time", "labels_table", "labels_query"):
            if self.labels is None and getattr(self, name) is not None:
                raise InputError(f"{name} is about a source of labels, but none is given. Add --labels.")


@dataclass(frozen=True)
class LabelOptions(JoinOptions):
    """Where the labels are, and how long a window waits for them."""

    target: str | None = option(None, "COL", "The column of labels. Default: the model's target.")
    label_delay: timedelta | None = option(
        None, "SPAN", "Settle a window this long after its end. Default: at 90% labelled."
    )
    min_labels: int = option(20, "N", "A window with fewer labels is insufficient.", ge=1)
    min_label_share: float = option(
        0.5, "SHARE", "Labels are overdue below this share, after the delay.", ge=0, le=1
    )


@dataclass(frozen=True)
class LedgerOptions:
    """Where predictions and labels are kept, so that each need be given only once."""

    ledger: str | None = option(
        None, "PATH", "Keep predictions and labels in this folder or object store.", secret=True, min_length=1
    )
    ledger_retention: timedelta = option(
        timedelta(days=180), "SPAN", "How long the ledger keeps a row. Default: 180d."
    )


@dataclass(frozen=True)
class RowOptions(JoinOptions):
    """Which rows a job learns from or is judged on, and where their labels are."""

    since: datetime | None = option(None, "TIME", "Use only rows from this time on.")
    until: datetime | None = option(None, "TIME", "Use only rows before this time.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.since and self.until and self.since >= self.until:
            raise InputError(f"since must be before until, got {self.since} and {self.until}. Swap them.")


@dataclass(frozen=True)
class AlarmOptions:
    """How large a change must be to raise an alert, and which alerts set the exit code."""

    alarm: Literal["calm", "strict"] = option(
        "calm", "RULE", "calm fires on a lasting change; strict on any, as if rows were independent."
    )
    tolerance: float | None = option(
        None,
        "SHARE",
        "The change in coverage that matters. Default: alpha / 5.",
        ge=0,
        le=0.5,
        remedy="It is a change in coverage, not a level: with a target of 90%, 0.05 lets 85% pass.",
    )
    width_tolerance: float = option(0.1, "SHARE", "The relative change in width that matters.", ge=0)
    brier_tolerance: float = option(0.1, "SHARE", "The relative rise in Brier score that matters.", ge=0)
    false_alarm: float = option(0.05, "SHARE", "The chance that a healthy stream alarms.", gt=0, lt=1)
    fail_on: tuple[str, ...] = option(
        ("all",), "KIND", f"Exit 3 on: all (default), none, critical, {', '.join(KINDS)}."
    )

    @property
    def failing(self) -> frozenset[str]:
        """The kinds and severities of alert that set the exit code."""
        return frozenset(KINDS if "all" in self.fail_on else self.fail_on)


@dataclass(frozen=True)
class CorrectionOptions:
    """Whether the threshold corrects itself."""

    adapt: bool = option(False, None, "Move the threshold after each settled window, and publish it.")
    reset_threshold: bool = option(False, None, "Return to calibration's threshold at the end of this job.")


@dataclass(frozen=True)
class ServedOptions:
    """How to read data that holds what a model served, and not its features."""

    predictions: bool = option(False, None, "Use DATA's served predictions, not its features.")
    column: Mapping[str, str] = option(
        dict,
        "OUTPUT=COL",
        "A log's own name for an output, as in lower=y_lo. Repeatable.",
        remedy="Write it as in lower=y_lo.",
    )


@dataclass(frozen=True)
class LogOptions(ServedOptions):
    """The same, for a log that may be another library's."""

    alpha: float | None = option(None, "A", "The alpha of another library's intervals.", gt=0, lt=1)
    n_calibration: int | None = option(
        None, "N", "The calibration size of another library's intervals.", ge=1
    )
    classes: tuple[Any, ...] | None = option(
        None, "CLASS", "A class of another library's sets, the positive last. Repeatable."
    )


@dataclass(frozen=True)
class DiagnosisOptions:
    """Where to look for the cause of a change."""

    segment: tuple[str, ...] = option((), "COL", "Track and alert on coverage by this column. Repeatable.")
    drift: bool = option(False, None, "Measure feature drift with Evidently.")
    drift_pages: bool = option(False, None, "Also keep Evidently's page for every window.")

    @property
    def wants_drift(self) -> bool:
        return self.drift or self.drift_pages


_FROM_ENVIRONMENT = "Its secret comes from the environment."


@dataclass(frozen=True)
class DestinationOptions:
    """Where notices go."""

    webhook: tuple[str, ...] = option(
        (), "URL", "POST alerts as JSON to this URL, or to the one in env:NAME.", secret=True
    )
    slack: bool = option(False, None, "Send alerts to Slack.", secret=True, remedy=_FROM_ENVIRONMENT)
    pagerduty: bool = option(
        False, None, "Send critical alerts to PagerDuty.", secret=True, remedy=_FROM_ENVIRONMENT
    )
    email: tuple[str, ...] = option((), "ADDRESS", "Mail alerts here.")


@dataclass(frozen=True)
class ChannelOptions(DestinationOptions):
    """Where notices go, and which."""

    min_severity: Mapping[str, str] = option(
        dict,
        "CHANNEL=LEVEL",
        "The least severity that a channel is sent, as in slack=critical.",
        remedy="Write it as in slack=critical.",
    )


@dataclass(frozen=True)
class MonitorOptions:
    windows: WindowOptions = WindowOptions()
    labels: LabelOptions = LabelOptions()
    ledger: LedgerOptions = LedgerOptions()
    diagnosis: DiagnosisOptions = DiagnosisOptions()
    log: LogOptions = LogOptions()
    alarms: AlarmOptions = AlarmOptions()
    correction: CorrectionOptions = CorrectionOptions()
    channels: ChannelOptions = ChannelOptions()
    reading: ReadOptions = ReadOptions()
    dry_run: bool = option(
        False, None, "Replay DATA, show which alerts would fire, and write and send nothing."
    )

    def __post_init__(self) -> None:
        for flag, given in (("--ledger", self.ledger.ledger), ("--adapt", self.correction.adapt)):
            if given and self.windows.weighted:
                raise InputError(
                    f"{flag} cannot use weights, got weight={self.windows.weight!r}. Leave out {flag}."
                )
        if not self.ledger.ledger:
            return
        if not (self.labels.id and (calendar := self.windows.calendar)):
            raise InputError("ledger needs each row's id and windows on the calendar. Give --id and --time.")
        needed = calendar.length + (self.labels.label_delay or timedelta())
        if self.ledger.ledger_retention <= needed:
            raise InputError(
                f"ledger_retention must be longer than a window and label_delay together ({needed}), got "
                f"{self.ledger.ledger_retention}. Raise --ledger-retention."
            )

    @property
    def of_replaced_version(self) -> "MonitorOptions":
        """The options with which a job settles the windows of an earlier holder of its alias."""

        return replace(
            self,
            windows=replace(
                self.windows, since="open" if self.windows.calendar else None, restate=False, max_silence=None
            ),
            correction=replace(self.correction, reset_threshold=False),
            # A ledger already holds this job's labels.
            labels=replace(self.labels, labels=None, labels_table=None, labels_query=None, label_time=None)
            if self.ledger.ledger
            else self.labels,
            channels=ChannelOptions(),
        )

    @property
    def digest(self) -> str:
        """Return a hash of the options that bear on what is recorded.

        Restated series store it, so this text must not change. Append a new option only where it is in use.
        """
        windows, labels, alarms, log = self.windows, self.labels, self.alarms, self.log
        size = repr(windows.window)
        if calendar := windows.calendar:
            size = f"Calendar(count={calendar.count}, unit={calendar.unit!a}, zone={calendar.zone!a})"
        text = (
            f"(({size}, {self.reading.zone!a}, {labels.label_delay!a}, {labels.min_labels}, "
            f"AlarmSettings(tolerance={alarms.tolerance}, width_tolerance={alarms.width_tolerance}, "
            f"brier_tolerance={alarms.brier_tolerance}, false_alarm={alarms.false_alarm}), "
            f"{self.diagnosis.segment!a}, {self.diagnosis.drift}), {log.alpha}, {log.n_calibration})"
        )
        text += "calm" if alarms.alarm == "calm" else ""
        if self.correction.adapt:
            text += " adapt"
        if windows.weighted:
            text += f" weight {windows.weight!a}"
        if windows.exclude:
            text += f" exclude {sorted(windows.exclude)!a}"
        return hashlib.sha256(text.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class MonitorEntry:
    """One monitor in a YAML file."""

    model: str = option(MISSING, None, "The model's URI.")
    data: str = option(MISSING, None, "Where its rows are.", secret=True)
    options: MonitorOptions = MonitorOptions()

    def __post_init__(self) -> None:
        if self.options.windows.restate:
            raise InputError("restate would rebuild the series on every pass. Run `monitor --restate` once.")
        if self.options.correction.reset_threshold:
            raise InputError("reset_threshold would undo every pass. Run `monitor --reset-threshold` once.")
        if not isinstance(self.options.labels.labels, str | None):
            raise InputError("labels must be one path or URL. Use a folder or a glob for several files.")


@dataclass(frozen=True)
class SilenceOptions:
    until: Any = option(None, "TIME|SPAN", "When it ends: a time, or a span from now such as 12h.")
    reason: str | None = option(None, "TEXT", "Why, for the record.")
    kind: AlertKind | None = option(None, "KIND", f"Only one of: {', '.join(KINDS)}.")
    end: bool = option(False, None, "End the model's silences now, or only those of --kind.")
    timezone: str | None = option(None, "ZONE", "Zone of an --until that names none. Default: UTC.")

    def __post_init__(self) -> None:
        if self.end and self.until is not None:
            raise InputError("Both end and until were given. End the silence first, and then set another.")
        if not self.end and self.until is None:
            raise InputError("A silence needs an end, got none. Give --until a time, or a span such as 12h.")
        if not (self.end or self.reason):
            raise InputError("A silence needs a reason, got none. Say why with --reason.")


@dataclass(frozen=True)
class RetireOptions:
    stream: str | None = option(None, "NAME", "Retire only this stream. Default: all.", min_length=1)
    version: int | None = option(None, "N", "Retire only this version, until its next job.", ge=1)
    reason: str | None = option(None, "TEXT", "Why, for the record.")
    undo: bool = option(False, None, "Let jobs monitor it again.")
    channels: DestinationOptions = DestinationOptions()

    def __post_init__(self) -> None:
        if self.undo and self.version:
            raise InputError(
                f"undo takes no version, got {self.version}. A version is monitored again by its next job."
            )


Score = Literal["lac", "aps", "raps", "absolute", "normalized", "cqr"]
RuleName = Literal["relative_bounds", "absolute_width", "relative_width"]


@dataclass(frozen=True)
class RuleOptions:
    """Which predictions count as reliable."""

    rule: RuleName | None = option(
        None, "RULE", "Mark reliable rows: relative_bounds, absolute_width or relative_width."
    )
    limit: float = option(0.3, "L", "The rule's limit on bounds or width.", ge=0)
    min_probability: float | None = option(
        None, "P", "Only rows with at least this probability can be reliable.", ge=0, le=1
    )

    def __post_init__(self) -> None:
        if self.rule is None and self.min_probability is not None:
            raise InputError(
                f"min_probability={self.min_probability} needs a rule. Pass one, such as 'relative_bounds'."
            )


@dataclass(frozen=True)
class CalibrationOptions:
    """How scores are made and turned into thresholds. A conformal model stores these."""

    alpha: float = option(
        0.1, "A", "The share of rows that may be missed: 0.1 promises 90% coverage.", gt=0, lt=1
    )
    method: Literal["split", "mondrian", "kernel", "localized"] = option(
        "split", "M", "split, mondrian (covers each class or --by group), kernel or localized."
    )
    score: Score | None = option(
        None, "S", "lac, aps or raps for classes; absolute, normalized or cqr for a quantity."
    )
    recalibration: Literal["temperature", "platt", "isotonic", "venn_abers", "auto"] | None = option(
        None, "R", "Correct the probabilities: temperature, platt, isotonic, venn_abers or auto."
    )
    bandwidth: float | None = option(
        None,
        "SIGMA",
        "The kernel's sigma. Default: from the distances among rows.",
        gt=1e-50,
        remedy="Give a positive number, or leave it out for the default.",
    )
    standardize: bool = option(True, None, "Whether the kernel scales the features first.")
    by: tuple[str, ...] = option(
        (),
        "COL",
        "A column whose groups mondrian covers. Repeatable. Default: the classes.",
        remedy=_BY_REMEDY,
    )
    floor: float | None = option(None, "VALUE", "The least that the target can be. No bound goes below it.")
    ceiling: float | None = option(None, "VALUE", "The most that the target can be. No bound goes above it.")
    positive: Any = option(None, "CLASS", "The class that a binary model's probability is of.")
    reliable: RuleOptions = RuleOptions()
    reference_rows: int = option(
        2000, "N", "How many calibration rows to store for drift and diagnosis; 0 stores none.", ge=0
    )
    seed: int = option(0, "N", "Fixes every random choice.", ge=0)

    def __post_init__(self) -> None:
        limits.enforce(len(self.by), limits.GROUP_COLUMNS, "columns in by", _BY_REMEDY)
        if self.by and self.method != "mondrian":
            raise InputError(
                f"by={', '.join(map(repr, self.by))} needs method='mondrian', got {self.method!r}."
            )
        if self.floor is not None and self.ceiling is not None and self.floor >= self.ceiling:
            raise InputError(
                f"floor must be below ceiling, got {self.floor:g} and {self.ceiling:g}. Swap them."
            )
        if self.bandwidth is not None and self.method not in ("kernel", "localized"):
            raise InputError(f"bandwidth needs method='kernel' or 'localized', got {self.method!r}.")


@dataclass(frozen=True)
class ColumnOptions:
    """The columns of a table that are more than features, or none."""

    time: str | None = option(None, "COL", "The rows' timestamps, so that alarms allow for daily swings.")
    drop: tuple[str, ...] = option((), "COL", "A column that is not a feature. Repeatable.")
    segment: tuple[str, ...] = option((), "COL", "Record coverage for each value of this column. Repeatable.")
    weight: str | None = _weight()


@dataclass(frozen=True)
class TrainOptions:
    target: str = option(MISSING, "COL", "The column to predict.")
    name: str = option(MISSING, "NAME", "The registered model that gets the new version.")
    task: Literal["binary", "multiclass", "regression"] | None = option(
        None, "KIND", "binary, multiclass or regression. Default: from the target."
    )
    class_weight: Literal["balanced"] | None = option(
        None, "balanced", "Give every class the same weight in fitting."
    )
    split: Literal["random", "time"] = option(
        "random", "HOW", "random, or time: fit on the earliest rows, calibrate on the next, test on the last."
    )
    features_of: str | None = option(
        None, "MODEL_URI", "Fit on this conformal model's features, and on no other column."
    )
    calibration: CalibrationOptions = CalibrationOptions()
    columns: ColumnOptions = ColumnOptions()
    rows: RowOptions = RowOptions()
    reading: ReadOptions = ReadOptions()

    def __post_init__(self) -> None:
        if self.split == "time" and not self.columns.time:
            raise InputError("split time needs the column that holds each row's time. Name it with --time.")
        if self.calibration.seed >= 2**32:
            raise InputError(f"seed must be from 0 to {2**32 - 1}, got {self.calibration.seed}. Try 0.")


@dataclass(frozen=True)
class RecalibrateOptions:
    """Those that go beside ``CalibrationOptions``, whose defaults the source model gives."""

    target: str | None = option(None, "COL", "The label column. Default: the one the model remembers.")
    name: str | None = option(None, "NAME", "The registered model. Default: the source's.")
    classes: tuple[Any, ...] | None = option(
        None, "CLASS", "The label of each of the model's probabilities, in order. Repeat it."
    )
    outputs: Literal["logits"] | None = option(
        None, "logits", "The model gives logits. Default: probabilities, or a quantity."
    )
    n_calibration: int | None = option(
        None, "N", "Register another library's sets as they are, which it calibrated on N rows.", ge=1
    )
    allow_pickle: bool = option(False, None, "Pickle a model that no safe format can hold.")
    ledger: str | None = option(
        None, "PATH", "In place of DATA, the rows that monitor --ledger has kept.", secret=True, min_length=1
    )
    columns: ColumnOptions = ColumnOptions()
    rows: RowOptions = RowOptions()
    log: ServedOptions = ServedOptions()
    reading: ReadOptions = ReadOptions()


@dataclass(frozen=True)
class PredictOptions:
    """Those that go beside ``RuleOptions``, whose defaults the model gives."""

    keep: tuple[str, ...] = option((), "COL", "Copy this column, such as an id, to the output. Repeatable.")
    alpha: float | None = option(
        None, "A", "The share of rows that may be missed. Default: the model's.", gt=0, lt=1
    )
    adapt: bool = option(False, None, "Use the threshold that `monitor --adapt` has published.")


@dataclass(frozen=True)
class EvidenceOptions:
    """How the gate takes labelled rows."""

    target: str | None = option(None, "COL", "The label column. Default: the model's.")
    time: str | None = option(None, "COL", "The rows' times, for --since and --until. Default: the model's.")
    weight: str | None = _weight()
    served_by: str | None = option(
        None, "MODEL_URI", "The version whose log DATA is. Default: the one that the candidate refreshes."
    )
    ledger: str | None = option(
        None, "PATH", "In place of DATA, the rows that monitor --ledger has kept.", secret=True, min_length=1
    )
    log: ServedOptions = ServedOptions()
    rows: RowOptions = RowOptions()
    reading: ReadOptions = ReadOptions()


@dataclass(frozen=True)
class GateOptions:
    """What the gate does with its decision."""

    alias: str = option("champion", "NAME", "The alias to move.")
    stream: str | None = option(None, "NAME", "The history to use without DATA.")
    dry_run: bool = option(False, None, "Decide, but record and move nothing.")
    override: str | None = option(None, "REASON", "Promote whatever the checks say, and record why.")
    policy: Path | None = option(
        None,
        "FILE",
        "A YAML file with any of the settings below.",
        remedy="Name a YAML file, or pass single limits as keywords.",
    )


def _share(help: str) -> Any:
    return option(None, "SHARE", help, gt=0, lt=1)


@dataclass(frozen=True)
class Policy:
    """What a candidate must show. Those that are None may depend on the candidate's alpha."""

    coverage_margin: float | None = _share("How far coverage may fall short. Default: 0.3 alpha.")
    by_class: bool = option(False, None, "Check the coverage of each class.")
    segment: tuple[str, ...] = option((), "COL", "Check the coverage of each value of a column.")
    segment_margin: float | None = _share(
        "The margin of a class or segment. Default: twice the coverage margin."
    )
    compare: bool = option(True, None, "Compare with the incumbent. Default: on.")
    accept_improvement: bool = option(
        False,
        None,
        "Pass a candidate that misses its target, if it is surely closer than a failing incumbent.",
    )
    width_margin: float = option(
        0.1, "SHARE", "How much wider than the incumbent. Default: 0.1, or 10%.", ge=0
    )
    brier_margin: float = option(0.05, "SHARE", "How much worse a Brier score. Default: 0.05, or 5%.", ge=0)
    min_coverage: float | None = _share("The least coverage, whatever the model's alpha.")
    max_width: float | None = option(None, "WIDTH", "The largest mean width.", gt=0)
    max_brier: float | None = option(None, "SCORE", "The largest Brier score.", gt=0)
    max_full_share: float | None = _share(
        "The largest share of sets with every class. Default: 1 - 2.5 alpha."
    )
    min_rows: int = option(100, "N", "The fewest labelled rows. Default: 100.", ge=1)
    windows: int = option(30, "N", "Settled windows to use without DATA. Default: 30.", ge=1)
    # Records hold it as it was written, so it stays text.
    max_age: str | timedelta = option("7d", "SPAN", "How old the last of those may be. Default: 7d.")

    def __post_init__(self) -> None:
        if self.accept_improvement and not self.compare:
            raise InputError("accept_improvement needs the comparison with the incumbent. Leave compare on.")
