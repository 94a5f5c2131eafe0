"""Markdown for the descriptions of a series run, a version and a registered model."""

from collections.abc import Mapping, Sequence
from urllib.parse import quote

from mlflow_conformal import names
from mlflow_conformal.pages.health import Health, ModelHealth, began
from mlflow_conformal.report.style import address, escape, fit
from mlflow_conformal.series.controls import Control
from mlflow_conformal.store.alias_timeline import AliasTimeline, Term
from mlflow_conformal.store.description import paragraphs
from mlflow_conformal.store.hosting import run_link, shows_pictures, version_link
from mlflow_conformal.text import abridge, counted, when

_ALERTS_SHOWN = 3
_SILENCES_SHOWN = 3
_SERVED_SHOWN = 4
# Beside those, as many as leave about a thousand characters to the model's owner.
_TERMS_SHOWN = 8
_VERDICT_CHARACTERS = 900


def control_lines(health: Health) -> list[str]:
    """Return a sentence on each silence, and on the excluded days that bear on the present."""
    if health.last is None:
        return []
    return [*(each.line(health.last.timezone) for each in health.silences), *health.last.exclusions]


def run_note(health: Health, name: str) -> str:
    """Return a series run's description. MLflow folds it to four lines, so the links come first."""
    links, verdict = _report_links(health), health.verdict
    if health.version:
        title = fit(abridge(f"{name} v{health.version}"), 480)
        links.append(f"[Model version: {title}]({address(version_link(name, health.version))})")
    return paragraphs(
        " · ".join([f"**{verdict.word}** {_dated(health)}".strip(), *links]),
        fit(verdict.message, _VERDICT_CHARACTERS),
        *(fit(each, 300) for each in control_lines(health)[: 2 * _SILENCES_SHOWN]),
    )


def status_block(health: Health) -> str:
    """Return, for a version's page, a stream's dated verdict, its other alerts, links and its picture."""
    stream = (
        "" if health.stream == names.DEFAULT_STREAM else f", stream {fit(abridge(health.stream, 60), 120)}"
    )
    verdict, series, others = health.verdict, health.series, health.alerts[1:]
    alerts = [
        f"- **{each.severity.capitalize()}:** {fit(verdict.without_advice(each), 240)}"
        for each in others[:_ALERTS_SHOWN]
    ]
    if len(others) > _ALERTS_SHOWN:
        alerts.append(f"- and {len(others) - _ALERTS_SHOWN:,} more, in the report")
    links, picture = [], ""
    if series and health.last:
        links = [*_report_links(health), f"[Charts of every metric]({address(series.link('model-metrics'))})"]
        if health.last.has_windows:
            picture = _picture(f"{health.last.rate.title()} over time", series.run_id, names.COVERAGE_PICTURE)
    return paragraphs(
        f"**Conformal monitor{stream}: {verdict.word}** {_dated(health)}".strip(),
        fit(verdict.message, _VERDICT_CHARACTERS),
        "\n".join(alerts),
        " · ".join(links),
        picture,
    )


def silences_block(silences: Sequence[Control]) -> str:
    return paragraphs(*(f"**Silenced.** {fit(each.sentence(), 400)}" for each in silences[-_SILENCES_SHOWN:]))


def replaced_block(successors: Mapping[str, Term]) -> str:
    """Return, for a version's page, what took each alias that it has lost."""
    lines = []
    for alias, term in successors.items():
        opening = f"**Replaced by v{term.version}** as" if term.version else "**Lost the alias**"
        time = f", {began(term)} UTC" if term.began_by else ""
        lines.append(f"{opening} {fit(alias, 60)}{time}. {_why(term)}")
    return paragraphs(*lines)


def model_block(model: ModelHealth) -> str:
    """Return how a model stands, what it serves, its silences and a picture."""
    served = model.served
    lines = [f"- {fit(_title(each), 120)}: {_linked_word(each)}" for each in served[:_SERVED_SHOWN]]
    if others := len(served) - len(lines):
        lines.append(f"- and {others:,} more")
    heading = f"**Conformal monitor: {model.standing[1]}**"
    return paragraphs(
        heading, "\n".join(lines), silences_block(model.silences[-1:]), _versions_picture(model)
    )


def shown_terms(timeline: AliasTimeline) -> dict[str, Sequence[Term]]:
    """Return each alias's latest terms, as many as the model's page has room for."""
    shown = max(_TERMS_SHOWN // max(len(timeline.terms), 1), 2)
    return {alias: terms[-shown:] for alias, terms in timeline.terms.items()}


def story_block(timeline: AliasTimeline) -> str:
    """Return each alias's terms, the newest first. It is a list, as MLflow gives a table no margins."""
    shown = shown_terms(timeline)
    rows = [
        f"- **{fit(alias, 60)}: {f'v{term.version}' if term.version else 'no version'}**"
        f"{_span(term, successor)}. {_why(term)}"
        for alias, terms in shown.items()
        for term, successor in reversed(list(zip(terms, [*terms[1:], None], strict=True)))
    ]
    earlier = (term for alias, terms in timeline.terms.items() for term in terms[: -len(shown[alias])])
    left_out = sum(term.how != "hand" for term in earlier)
    more = f"The model's experiment has the gate's records of {counted(left_out, 'earlier move')}."
    heading = "**History of the aliases** (times in UTC)"
    return paragraphs(heading, "\n".join(rows), more if left_out else "") if rows else ""


def _dated(health: Health) -> str:
    """A status that is not the last job's says its own time in its sentence."""
    if not (last := health.last) or last.as_of is None:
        return ""
    time = f"as of {when(last.as_of, last.timezone, clock=True, short=True)} {escape(last.timezone)}"
    return f"· its last findings, {time}" if health.why else time


def _report_links(health: Health) -> list[str]:
    assert health.series is not None
    pages = {"Open the report": names.REPORT_PAGE}
    if health.last and health.last.drift_page:
        pages["Evidently's page on drift"] = health.last.drift_page
    return [f"[{text}]({address(health.series.link(f'artifacts/{path}'))})" for text, path in pages.items()]


def _picture(text: str, run_id: str, path: str) -> str:
    return (
        f"![{text}](get-artifact?path={path}&run_uuid={quote(run_id, safe='')})" if shows_pictures() else ""
    )


def _title(health: Health) -> str:
    stream = "" if health.stream == names.DEFAULT_STREAM else f", stream {health.stream}"
    return f"v{health.version}{f' ({joined})' if (joined := ', '.join(health.aliases)) else ''}{stream}"


def _linked_word(health: Health) -> str:
    word = health.verdict.word
    if health.series and health.last:
        word = f"[{word}]({address(health.series.link(f'artifacts/{names.REPORT_PAGE}'))})"
    if health.heartbeat is None:
        return f"{word}. {fit(health.why, 160)}".removesuffix(". ")
    day = health.heartbeat.ran_at.replace(hour=0, minute=0)
    return f"{word}, last checked on {when(day, 'UTC', short=True)}"


def _versions_picture(model: ModelHealth) -> str:
    """Show the picture drawn by the latest job on the worst that is served, or on its alias before."""
    for served in model.served:
        drawn = [
            (each.heartbeat.ran_at, each.series.run_id, each.last.picture)
            for each in model.monitors
            if each.series and each.heartbeat and each.last and each.last.trend
            if each.stream == served.stream and served.version in (each.version, each.left_for)
        ]
        if drawn:
            return _picture("Coverage across versions", *max(drawn)[1:])
    return ""


def _span(term: Term, successor: Term | None) -> str:
    if successor is None:
        return f" since {began(term)}" if term.began_by else ""
    start = f" from {began(term)}" if term.began_by else ""
    return start + (f" until {began(successor)}" if successor.began_by else "")


def _why(term: Term) -> str:
    if term.how == "hand":
        return f"{'Set' if term.version else 'Removed'} by hand, without the gate."
    if (run := term.record) is None:
        return (
            f"{'Rolled back' if term.how == 'rollback' else 'Promoted'}. The record of why has been deleted."
        )
    reason, user = (
        run.data.params.get("override") or run.data.params.get("reason"),
        run.data.tags.get("mlflow.user"),
    )
    what = (
        "Rolled back" if term.how == "rollback" else "Promoted by override" if reason else "Passed the gate"
    )
    link = run_link(run.info.experiment_id, run.info.run_id, f"artifacts/{names.DECISION_PAGE}")
    by = f" ({fit(user, 40)})" if user else ""
    return f"[{what}]({address(link)}){by}{f': {fit(reason, 160)}' if reason else '.'}"
