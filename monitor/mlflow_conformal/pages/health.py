"""The ``Health`` of each of a model's monitors. Pages, tags, ``status`` and Prometheus all show this."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from mlflow_conformal import names
from mlflow_conformal.alerts import Alert
from mlflow_conformal.series.controls import Control
from mlflow_conformal.series.verdict import STANDINGS, Tone, Verdict
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.alias_timeline import Term, follows_tag
from mlflow_conformal.store.commit_log import CommitLog
from mlflow_conformal.store.connection import MissingHistoryError, is_active
from mlflow_conformal.store.entries import Heartbeat, Series
from mlflow_conformal.store.registry import alias_in, under_name
from mlflow_conformal.store.series_runs import retirement_of
from mlflow_conformal.store.snapshot import LastJob, Snapshot, from_history, is_current, read_last_job
from mlflow_conformal.text import when

# Each status, the worst first, with its word and tone.
STATUSES: dict[str, tuple[str, Tone]] = {
    "alert": STANDINGS["alert"],
    "missing": ("History missing", "warning"),
    "stopped": ("Monitor stopped", "warning"),
    "below_target": STANDINGS["below_target"],
    "unmonitored": ("Not monitored", "waiting"),
    "insufficient": STANDINGS["insufficient"],
    "pending": STANDINGS["pending"],
    "ok": STANDINGS["ok"],
    "replaced": ("Replaced", "waiting"),
    "retired": ("Retired", "waiting"),
}
_TONES = ("critical", "warning", "waiting", "ok")


@dataclass(frozen=True)
class Health:
    """How one version's stream stands. It has no ``series`` until a job has watched it.

    ``why`` explains a status that is not the ``last`` job's. Its jobs were given the URI ``follows``. If
    that now means another version, it is ``left_for`` that one.
    """

    version: str | None
    stream: str
    status: str
    why: str = ""
    aliases: tuple[str, ...] = ()
    series: Series | None = None
    last: LastJob | None = None
    heartbeat: Heartbeat | None = None
    follows: str | None = None
    left_for: str | None = None
    silences: tuple[Control, ...] = ()

    @property
    def has_ended(self) -> bool:
        return self.status in ("replaced", "retired")

    @property
    def alerts(self) -> tuple[Alert, ...]:
        """An alert does not end because its monitor has stopped."""
        return self.last.alerts if self.last and not self.has_ended else ()

    @property
    def verdict(self) -> Verdict:
        last, (word, tone) = self.last, STATUSES[self.status]
        found = last.verdict if last else None
        if found and not self.why:
            return found
        said = found.sentence if found else last.alerts[0].message if last and last.alerts else ""
        if said and self.why:
            said = f"Its last job found this: {said}"
        if self.alerts and self.why:
            word, tone = f"{word} during an alert", self.alerts[0].severity
        sentence = " ".join(filter(None, [self.why, said]))
        return replace(found or Verdict("", tone, ""), word=word, tone=tone, sentence=sentence, advice=None)

    @property
    def gravity(self) -> tuple[bool, int, int]:
        return not self.alerts, list(STATUSES).index(self.status), _TONES.index(self.verdict.tone)


@dataclass(frozen=True)
class ModelHealth:
    """A model's ``monitors``, and those that its aliases' holders still lack."""

    snapshot: Snapshot
    monitors: tuple[Health, ...]
    unwatched: tuple[Health, ...]
    silences: tuple[Control, ...]

    @property
    def served(self) -> list[Health]:
        """What is in use, the worst first: the aliases' holders, or with no alias what jobs watch."""
        current = [each for each in self.monitors if not each.has_ended]
        if self.snapshot.timeline.holders:
            current = [each for each in current if each.aliases]
        elif running := {each.version for each in current if each.status != "stopped"}:
            # The jobs have gone on to another version.
            current = [each for each in current if each.version in running]
        # An alias that no job has ever followed, such as a challenger, does not speak for the model.
        return sorted(
            [*current, *self.unwatched], key=lambda each: (not (each.series or each.follows), each.gravity)
        )

    @property
    def standing(self) -> tuple[str, str]:
        """The model's own status and word."""
        if served := self.served:
            return served[0].status, served[0].verdict.word
        has_retired = any(each.status == "retired" for each in self.monitors)
        is_retired = has_retired or self.snapshot.controls.retirement(names.DEFAULT_STREAM)
        status = "retired" if is_retired else "unmonitored"
        return status, STATUSES[status][0]


def model_health(snapshot: Snapshot, now: datetime, *, checks_history: bool = False) -> ModelHealth:
    """Judge a model's monitors. Without ``checks_history``, the runs' tags are taken on trust."""
    silences = snapshot.controls.silences(now)
    found = [_placed(series, run, snapshot) for series, run in snapshot.runs.items()]
    monitors = [_judged(each, found, snapshot, now, checks_history=checks_history) for each in found]
    monitors = [each if each.has_ended else replace(each, silences=silences) for each in monitors]
    return ModelHealth(snapshot, tuple(monitors), tuple(_unwatched(monitors, snapshot, now)), silences)


def _placed(series: Series, run: Any, snapshot: Snapshot) -> Health:
    """Return a series with what its run's tags say, and no status yet."""
    catalog, version, tags = snapshot.catalog, series.version if snapshot.model else None, _tags(run)
    heartbeat, aliases = runs.read_heartbeat(tags), snapshot.timeline.aliases_of(version)
    follows = under_name(heartbeat.follows, catalog.name) if heartbeat else None
    # Another job may follow it through another alias.
    uris = (f"models:/{catalog.name}@{alias}" for alias in aliases)
    still = [uri for uri in uris if tags.get(follows_tag(uri, catalog.key, series.stream)) == "yes"]
    if still and _meant(follows, series, snapshot) != version:
        follows = still[0]
    meant = _meant(follows, series, snapshot)
    left_for = meant if meant != version else None
    last = read_last_job(tags)
    return Health(version, series.stream, "", "", aliases, series, last, heartbeat, follows, left_for)


def _meant(uri: str | None, series: Series, snapshot: Snapshot) -> str | None:
    """Return the version that the URI of a series' jobs means now."""
    if snapshot.model is None:
        return None
    if uri in (None, series.model):
        return series.version
    alias = alias_in(str(uri)) or "latest"
    return snapshot.latest if alias.lower() == "latest" else snapshot.timeline.holders.get(alias)


def _judged(
    health: Health, others: Sequence[Health], snapshot: Snapshot, now: datetime, *, checks_history: bool
) -> Health:
    series, last = health.series, health.last
    assert series is not None
    retirement = retirement_of(series, snapshot.controls, _tags(run := snapshot.runs[series]))
    ended = retirement.sentence() if retirement else _replacement(health, snapshot)
    try:
        if not is_active(run):
            raise runs.missing_run(series, run)
        is_trusted = last and (ended or (last.commit and not checks_history))
        if not (is_trusted or (last and is_current(last, series.history_id))):
            health = replace(health, last=from_history(CommitLog(series), last))
    except MissingHistoryError as error:
        if not ended:
            return replace(health, status="missing", why=str(error), last=None)
    if ended:
        return replace(health, status="retired" if retirement else "replaced", why=ended)
    if why := _stoppage(health, others, snapshot, now):
        return replace(health, status="stopped", why=why)
    assert health.last is not None
    return replace(health, status=health.last.status)


def _replacement(health: Health, snapshot: Snapshot) -> str:
    """Say what has replaced a version, if its monitor's last word is from before that."""
    successors = snapshot.timeline.successors(health.version)
    if health.left_for:
        alias = alias_in(health.follows or "") or ""
        return (
            replaced_sentence(alias, successors[alias])
            if alias in successors
            else (f"It was replaced by v{health.left_for}.")
        )
    taken = {alias: term for alias, term in successors.items() if term.version}
    # A job that names the version by its number may go on, and what it says then stands.
    ran_at = health.heartbeat and health.heartbeat.ran_at
    if health.aliases or any(ran_at and (term.began_by or ran_at) < ran_at for term in taken.values()):
        return ""
    return " ".join(replaced_sentence(*each) for each in taken.items())


def replaced_sentence(alias: str, successor: Term) -> str:
    by = f"was replaced by v{successor.version} as" if successor.version else "lost the alias"
    time = f", {began(successor)} UTC" if successor.began_by else ""
    return f"It {by} {alias}{time}."


def began(term: Term) -> str:
    assert term.began_by is not None
    return ("before " if term.how == "hand" else "") + when(term.began_by, "UTC", clock=True, short=True)


def _stoppage(health: Health, others: Sequence[Health], snapshot: Snapshot, now: datetime) -> str:
    """Say why no job watches a series, if none does."""
    assert health.series is not None
    if health.heartbeat is None or health.last is None:
        return "No job on it has finished."
    if health.version and _meant(health.follows, health.series, snapshot) is None:
        return f"Its jobs follow {health.follows}, and that alias has been removed."
    # After a rollback, the job that will come back to this version last ran on another.
    returning = (each for each in others if (each.left_for, each.stream) == (health.version, health.stream))
    alike = (health, *returning) if health.version else (health,)
    return "" if _is_running(alike, now) else _last_ran(alike)


def _is_running(monitors: Sequence[Health], now: datetime) -> bool:
    return any(each.heartbeat and not each.heartbeat.has_stopped(now) for each in monitors)


def _last_ran(monitors: Sequence[Health]) -> str:
    ran_at = max(each.heartbeat.ran_at for each in monitors if each.heartbeat)
    return f"No job has run since {when(ran_at, 'UTC', clock=True, short=True)} UTC."


def _unwatched(monitors: Sequence[Health], snapshot: Snapshot, now: datetime) -> Iterator[Health]:
    """Yield the streams that an alias has brought to a version, and the holders that nobody watches."""
    timeline, watched = snapshot.timeline, {(each.version, each.stream) for each in monitors}
    holders, left = set(timeline.holders.values()), dict[tuple[str, str], list[Health]]()
    for each in monitors:
        if each.left_for and each.status != "retired" and (each.left_for in holders or not holders):
            left.setdefault((each.left_for, each.stream), []).append(each)
    for (version, stream), earlier in sorted(left.items()):
        if (version, stream) not in watched:
            is_due = _is_running(earlier, now)
            status, why = ("unmonitored", "") if is_due else ("stopped", _last_ran(earlier))
            yield Health(
                version, stream, status, why, timeline.aliases_of(version), follows=earlier[-1].follows
            )
    if not snapshot.controls.retirement(names.DEFAULT_STREAM):
        known = {each.version for each in monitors if not each.has_ended} | {version for version, _ in left}
        for version in sorted(holders - known):
            yield Health(version, names.DEFAULT_STREAM, "unmonitored", "", timeline.aliases_of(version))


def _tags(run: Any) -> Mapping[str, str]:
    return run.data.tags if run else {}
