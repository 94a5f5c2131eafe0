"""The public ``silence``."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from mlflow_conformal.display import Displayed
from mlflow_conformal.durations import is_duration, parse_duration
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.monitoring import SilenceOptions
from mlflow_conformal.pages.showing import show_model
from mlflow_conformal.series.controls import Control, Controls
from mlflow_conformal.sources import parse_time
from mlflow_conformal.store.catalog import open_catalog
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.control_log import add_control, controlled_catalog
from mlflow_conformal.store.decisions import current_user
from mlflow_conformal.text import Plain, when
from mlflow_conformal.validation import parse_keywords, shown


@dataclass(frozen=True, repr=False)
class Silences(Displayed, Plain):
    """The ``silences`` that hold for a model after a call, and what the call did, as a ``message``."""

    name: str
    message: str
    silences: tuple[Control, ...]
    notes: tuple[str, ...]

    def _headline(self) -> str:
        return self.message


def silence(
    name: str,
    *,
    until: str | datetime | timedelta | None = None,
    reason: str | None = None,
    kind: str | None = None,
    end: bool = False,
    timezone: str | None = None,
) -> Silences:
    """Hold back a model's notices for a while, for all its versions and streams.

    The status and the exit codes stay true. An alert that still fires is sent by the first job after the
    silence, and the end of an alert that was sent before it is sent as usual.

    Example:
        mc.silence("churn", until="12h", reason="Upstream fix is on its way")

    Args:
        name: The registered model's name.
        until: A time, or a span from now such as ``12h``. A date means the start of that day.
        reason: Why, for the record. Only ``end`` can do without it.
        kind: Only this kind of alert, such as ``labels_overdue``.
        end: End the model's silences now, or only those of ``kind``.
        timezone: The zone of an ``until`` that names none; by default UTC.
    """
    options, now = parse_keywords(SilenceOptions, locals()), datetime.now(UTC)
    ends = None if options.end else _until(options, now)
    control = Control(
        "end_silence" if options.end else "silence",
        current_user(),
        now,
        options.reason or "",
        ends,
        options.kind,
    )

    def is_needed(controls: Controls) -> bool:
        held = controls.silences(now)
        if not options.end:
            return (ends, control.kind, control.reason) not in [(s.until, s.kind, s.reason) for s in held]
        if control.kind and {each.kind for each in held} & {None, control.kind} == {None}:
            raise InputError(
                f"{name} has no silence of {control.kind} alone, but one of all kinds. Leave out --kind to "
                "end that."
            )
        return any(control.kind in (None, each.kind) for each in held)

    with store_errors() as notes:
        catalog = controlled_catalog(name)
        if not (catalog or is_needed(Controls())):
            return Silences(name, f"{name} has no silence to end.", (), ())
        controls = add_control(catalog or open_catalog(name), control, is_needed)
        show_model(name, afresh=True)
    if control in controls.log:
        message = f"{name}: {control.sentence(options.timezone or 'UTC')}"
    else:
        message = (
            f"{name} has no such silence to end." if options.end else f"{name} has this silence already."
        )
    return Silences(name, message, controls.silences(now), tuple(notes))


def _until(options: SilenceOptions, now: datetime) -> datetime:
    given, zone = options.until, options.timezone or "UTC"
    if is_duration(given):
        until = now + parse_duration(given, "until")
    else:
        until = parse_time(given, timezone=zone, setting="until (a span such as 12h, or a time)")
    if until <= now:
        raise InputError(
            f"until must be in the future, got {shown(given)}, which is {when(until, zone, clock=True)} "
            f"{zone}. Give a later time, or a span such as 12h."
        )
    return until
