"""Who is told what: silences, retirements, excluded days, and the notices that each channel is due."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import Literal, TypeAlias
from zoneinfo import ZoneInfo

from mlflow_conformal import limits
from mlflow_conformal.alerts import SEVERITIES, UNDER, Alert, AlertKind, Severity
from mlflow_conformal.errors import InputError
from mlflow_conformal.text import MONTHS, Plain, one_line, when

FORGET = "none"
_DAY = r"[12]\d{3}-\d\d-\d\d"
_FORM = re.compile(rf"(?P<first>{_DAY})(?:\s*\.\.\s*(?P<last>{_DAY}))?(?:\s*=(?P<reason>.*))?")
_EXAMPLES = "Write it as in 2025-12-25, 2025-12-24..2025-12-26 or 2025-12-25=Christmas."
# A channel's key, and an alert to send there.
Send: TypeAlias = tuple[str, Alert]


@dataclass(frozen=True)
class Control(Plain):
    """One act, with who did it, when and why. A ``kind``, ``stream`` or ``version`` of None means all."""

    action: Literal["silence", "end_silence", "retire", "resume"]
    by: str
    at: datetime
    reason: str = ""
    until: datetime | None = None
    kind: AlertKind | None = None
    stream: str | None = None
    version: str | None = None

    def sentence(self, zone: str = "UTC") -> str:
        notices = f"{self.kind} notices" if self.kind else "all notices"
        monitoring = f"monitoring of the stream {self.stream}" if self.stream else "monitoring"
        monitoring += f" for v{self.version}" if self.version else ""
        did = {
            "silence": f"silenced {notices} until {when(self.until or self.at, zone, clock=True)} {zone}",
            "end_silence": f"ended the silence of {notices}",
            "retire": f"retired {monitoring}",
            "resume": f"resumed {monitoring}",
        }
        return signed(did[self.action], self.by, self.at, self.reason, zone)

    def line(self, zone: str = "UTC") -> str:
        """Return the sentence after one word that says what it is about."""
        word = {"silence": "Silenced", "end_silence": "Ended", "retire": "Retired", "resume": "Resumed"}
        return f"{word[self.action]}. {self.sentence(zone)}"


def signed(did: str, by: str, at: datetime, reason: str, zone: str) -> str:
    """Return a sentence on who did something, when and why."""
    why = f" Reason: {reason}{'' if reason.endswith(('.', '!', '?')) else '.'}" if reason else ""
    return f"On {when(at, zone, clock=True)} {zone}, {by} {did}.{why}"


@dataclass(frozen=True)
class Controls:
    """A model's controls, in the order in which they were recorded."""

    log: tuple[Control, ...] = ()

    def silences(self, now: datetime) -> tuple[Control, ...]:
        """Return the silences that hold. Each runs to its own end, whatever others there are."""
        held: list[Control] = []
        for each in self.log:
            if each.action == "silence" and each.until and each.until > now:
                held.append(each)
            elif each.action == "end_silence":
                held = [silence for silence in held if each.kind not in (None, silence.kind)]
        return tuple(held)

    def retirement(self, stream: str | None) -> Control | None:
        """Return the act that keeps a stream retired, or with None the whole model."""
        acts = (each for each in reversed(self.log) if each.action in ("retire", "resume"))
        last = next((each for each in acts if each.stream in (None, stream) and not each.version), None)
        return last if last and last.action == "retire" else None

    def version_retirement(self, version: str, stream: str) -> Control | None:
        """Return the last act that retired one version's stream. It holds back no job."""
        acts = (each for each in reversed(self.log) if each.version == version)
        return next((each for each in acts if each.stream in (None, stream)), None)


def is_muted(alert: Alert, silences: Iterable[Control]) -> bool:
    """An alert's end is never muted, or an incident from before the silence would stay open."""
    kinds = None, alert.kind, "coverage_under" if alert.kind in UNDER else None
    return alert.state == "firing" and any(each.kind in kinds for each in silences)


@dataclass(frozen=True)
class Exclusion:
    """The days from ``first`` to ``last``, both included, in the series' zone."""

    first: date
    last: date
    reason: str
    by: str
    at: datetime

    def span(self, zone: str) -> tuple[datetime, datetime]:
        return _midnight(self.first, zone), _midnight(self.last + timedelta(days=1), zone)

    def sentence(self, zone: str) -> str:
        days = (f"{day.day} {MONTHS[day.month - 1]} {day.year}" for day in sorted({self.first, self.last}))
        return signed(f"excluded {' to '.join(days)}", self.by, self.at, self.reason, zone)

    def line(self, zone: str) -> str:
        return f"Excluded. {self.sentence(zone)}"


@lru_cache(maxsize=2 * limits.EXCLUSIONS)
def _midnight(day: date, zone: str) -> datetime:
    return datetime.combine(day, time(), ZoneInfo(zone)).astimezone(UTC)


def parse_days(value: object) -> tuple[date, date, str]:
    """Return the first day, the last day and the reason in one value of ``exclude``.

    >>> parse_days("2025-12-24..2025-12-26=Holiday")
    (datetime.date(2025, 12, 24), datetime.date(2025, 12, 26), 'Holiday')
    """
    try:
        if (found := _FORM.fullmatch(one_line(str(value)))) is None:
            raise ValueError(value)
        first, last = date.fromisoformat(found["first"]), date.fromisoformat(found["last"] or found["first"])
    except ValueError:
        raise InputError(f"exclude takes whole days, got {str(value)!r:.60}. {_EXAMPLES}") from None
    if first > last:
        raise InputError(f"exclude takes the earlier day first, got {first}..{last}. Swap them.")
    reason = (found["reason"] or "").strip()
    limits.enforce(len(reason), limits.REASON_CHARACTERS, "characters in a reason", "Shorten it.")
    return first, last, reason


def remembered(
    known: Iterable[Exclusion], given: Sequence[Exclusion], *, forget: bool
) -> tuple[Exclusion, ...]:
    """Add a job's exclusions to a series'. Days that are given again keep who gave them first, and when."""
    again = {(each.first, each.last) for each in given}
    found = {days: each for each in known if (days := (each.first, each.last)) in again or not forget}
    for each in given:
        before = found.get((each.first, each.last))
        if before is None or each.reason not in ("", before.reason):
            found[each.first, each.last] = each
    remedy = f"Join days into ranges, or forget the earlier ones with --exclude {FORGET}."
    limits.enforce(len(found), limits.EXCLUSIONS, "exclusions in a series", remedy)
    return tuple(found[days] for days in sorted(found))


def excluded_time(spans: Sequence[tuple[datetime, datetime]], start: datetime, end: datetime) -> timedelta:
    """Return how much of the time from ``start`` to ``end`` lies in spans, which are in order of start."""
    total = timedelta()
    for first, after in spans:
        if (reached := min(after, end)) > (begun := max(first, start)):
            total, start = total + (reached - begun), reached
    return total


@dataclass(frozen=True)
class Lease:
    """One job's claim on sending notices. ``host`` is a hash."""

    host: str
    process: int
    until: datetime


@dataclass(frozen=True)
class Outbox:
    """``delivered`` maps a channel and an alert's id to the state and severity that it last got.

    That is "" if none has got through yet. ``tenure`` rises whenever an alert that was ended may fire
    again, as after a rollback or a restatement, so that its notice gets a new key.
    """

    delivered: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    lease: Lease | None = None
    tenure: int = 1

    @property
    def open_alerts(self) -> set[str]:
        """The ids of the alerts that some channel has yet to hear the end of."""
        return {alert_id for heard in self.delivered.values() for alert_id in heard}

    def pending_notices(self, alerts: Iterable[Alert], channel: str, min_severity: Severity) -> list[Alert]:
        """Return the alerts to send, ends first. One that came and went unheard is never sent."""
        heard, wanted = self.delivered.get(channel, {}), SEVERITIES[SEVERITIES.index(min_severity) :]
        due = [
            alert
            for alert in alerts
            if heard.get(alert.id) != _mark(alert)
            and (alert.id in heard or (alert.state == "firing" and alert.severity in wanted))
        ]
        return sorted(due, key=lambda alert: alert.state == "firing")

    def as_resolved(self, alerts: Iterable[Alert], message: str, now: str) -> list[Alert]:
        """Return, as resolved, every alert that some channel believes to be firing."""
        heard = self.open_alerts
        return [
            replace(alert, state="resolved", until=now, message=message) if alert.state == "firing" else alert
            for alert in alerts
            if alert.id in heard
        ]

    def claimed(self, lease: Lease | None, sends: Iterable[Send]) -> "Outbox":
        """Note sends before they are made, since one that seems to fail may have arrived and need an end."""
        delivered = {channel: dict(heard) for channel, heard in self.delivered.items()}
        for channel, alert in sends:
            delivered.setdefault(channel, {}).setdefault(alert.id, "")
        return replace(self, delivered=delivered, lease=lease)

    def released(self, lease: Lease, sent: Iterable[Send]) -> "Outbox":
        delivered = {channel: dict(heard) for channel, heard in self.delivered.items()}
        for channel, alert in sent:
            heard = delivered.setdefault(channel, {})
            heard[alert.id] = _mark(alert)
            if alert.state == "resolved":
                del heard[alert.id]
        kept = {channel: heard for channel, heard in delivered.items() if heard}
        return replace(self, delivered=kept, lease=None if self.lease == lease else self.lease)


def _mark(alert: Alert) -> str:
    return f"{alert.state}-{alert.severity}"
