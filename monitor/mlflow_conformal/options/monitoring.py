"""The options of ``monitor``, ``silence`` and ``retire``."""

import hashlib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal

from mlflow_conformal import names
from mlflow_conformal.alerts import KINDS, UNDER, AlertKind
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.rows import (
    LabelOptions,
    LedgerOptions,
    LogOptions,
    ReadOptions,
    option,
    weight_option,
)

if TYPE_CHECKING:
    from mlflow_conformal.series.window_policy import Calendar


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
    weight: str | None = weight_option()
    restate: bool = option(False, None, "Replace the windows that this input holds, in a new run.")
    max_silence: timedelta | None = option(
        None, "SPAN", "Alert when the newest row is older. Default: 10d without a new row."
    )
    exclude: tuple[Any, ...] = option(
        (), "DAYS", "Log but do not judge DAY or DAY..DAY, with an optional =REASON; or none. Repeatable."
    )

    def __post_init__(self) -> None:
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
class AlarmOptions:
    """How large a change must be to raise an alert, and which alerts set the exit code."""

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
    false_alarm: float = option(0.05, "SHARE", "The chance of a false alarm in a year.", gt=0, lt=1)
    fail_on: tuple[str, ...] = option(
        ("all",), "KIND", f"Exit 3 on: all (default), none, critical, {', '.join(KINDS)}."
    )

    @property
    def failing(self) -> frozenset[str]:
        """The kinds and severities of alert that set the exit code."""
        # A job that asks for coverage_under must not fall silent when its model makes another promise.
        broken = UNDER if "coverage_under" in self.fail_on else ()
        return frozenset(KINDS if "all" in self.fail_on else (*self.fail_on, *broken))


@dataclass(frozen=True)
class CorrectionOptions:
    """Whether the threshold corrects itself."""

    adapt: bool = option(False, None, "Move the threshold after each settled window, and publish it.")
    reset_threshold: bool = option(False, None, "Return to calibration's threshold at the end of this job.")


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
    repair: bool = option(
        False, None, "When coverage alerts, recalibrate on recent rows, gate the result and move the alias."
    )
    dry_run: bool = option(
        False, None, "Replay DATA, show which alerts would fire, and write and send nothing."
    )

    def require_time(self) -> None:
        """Refuse what needs times and has none. A job asks, since a prediction log names its own."""
        windows = self.windows
        if windows.calendar and windows.time is None:
            raise InputError(
                f"window {windows.window} needs a time column. Name it with --time, or give ROWS."
            )
        if windows.since not in (None, "all") and not windows.calendar:
            raise InputError("since needs windows on the calendar. Give --time, and a --window such as 1d.")
        if windows.exclude and windows.time is None:
            raise InputError("exclude needs the column that holds each row's time. Name it with --time.")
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
    def without_resets(self) -> "MonitorOptions":
        """The options less those that are meant for one series, once."""
        correction = replace(self.correction, reset_threshold=False)
        return replace(self, windows=replace(self.windows, restate=False), correction=correction)

    @property
    def of_replaced_version(self) -> "MonitorOptions":
        """The options with which a job settles the windows of an earlier holder of its alias."""
        windows = replace(self.windows, since="open" if self.windows.calendar else None, max_silence=None)
        labels = self.labels
        if self.ledger.ledger:
            # A ledger already holds this job's labels.
            labels = replace(labels, labels=None, labels_table=None, labels_query=None, label_time=None)
        return replace(self, windows=windows, labels=labels, channels=ChannelOptions()).without_resets

    @property
    def digest(self) -> str:
        """Return a hash of the options that bear on what is recorded, by which a retry is known."""
        windows, labels = self.windows, self.labels
        recorded = (
            (windows.window, self.reading.zone, windows.weight, sorted(windows.exclude)),
            (labels.label_delay, labels.min_labels, self.log.alpha, self.log.n_calibration),
            (replace(self.alarms, fail_on=()), self.diagnosis.segment, self.diagnosis.drift),
            self.correction.adapt,
        )
        return hashlib.sha256(ascii(recorded).encode()).hexdigest()[:12]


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
