"""Markdown for GitHub and MLflow: a user's text escaped, and a stream's status for the descriptions."""

import html
import re
from urllib.parse import quote

from mlflow_conformal import names
from mlflow_conformal.report.view import SeriesView
from mlflow_conformal.text import abridge, clip, when

# Character references, because MLflow's renderer honours only some of the backslash escapes.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=#]|#$|(?<=\.)\.(?=\.)")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")
# Links, mentions, issue numbers and emoji are found after references are decoded, so these are parted
# by an invisible word joiner.
_FOUND_IN_TEXT = re.compile(
    r"(?<=www)(?=\.)|(?<=:)(?=//|[\w+-]+:(?!\d))|(?<=@)(?=\S)|(?<=#)(?=\d)", re.IGNORECASE
)
_WORD_JOINER = "\u2060"
_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_ALERTS_SHOWN = 3
_CONTROLS_SHOWN = 6


def escape(text: str) -> str:
    """Return one line of Markdown that shows as ``text``, in a paragraph, a table cell or a link.

    >>> escape("<b>a|b</b> _x arr_delay")
    '&lt;b&gt;a&#124;b&lt;/b&gt; &#95;x arr_delay'
    """
    line = _FOUND_IN_TEXT.sub(_WORD_JOINER, _BLANKS.sub(" ", text).strip())
    line = _MARKUP.sub(lambda found: _reference(found[0]), html.escape(line, quote=False))
    line = _LIST_NUMBER.sub(lambda found: found[1] + _reference(found[2]), line)
    return line.replace(_WORD_JOINER, _reference(_WORD_JOINER))


def _reference(character: str) -> str:
    return f"&#{ord(character)};"


def status_block(
    view: SeriesView, *, run_id: str | None, run_link: str, report_link: str, drift_link: str | None = None
) -> str:
    """Return the verdict, the first few firing alerts, links, and the coverage picture of the run ``run_id``.

    It is under 2,500 characters, and dated, since it stays on the page when the jobs stop.
    """
    stream = "" if view.stream == names.DEFAULT_STREAM else f", stream {fit(abridge(view.stream, 60), 120)}"
    as_of = f"{when(view.as_of, view.timezone, clock=True, short=True)} {escape(view.timezone)}"
    others = view.firing[1:]
    alerts = [
        f"- **{each.severity.capitalize()}:** {fit(view.verdict.without_advice(each), 240)}"
        for each in others[:_ALERTS_SHOWN]
    ]
    if len(others) > _ALERTS_SHOWN:
        alerts.append(f"- and {len(others) - _ALERTS_SHOWN:,} more, in the report")
    links = [*_report_links(report_link, drift_link), f"[Charts of every metric]({address(run_link)})"]
    picture = f"get-artifact?path={names.COVERAGE_PICTURE}&run_uuid={quote(run_id or '', safe='')}"
    paragraphs = [
        f"**Conformal monitor{stream}: {view.verdict.word}** as of {as_of}",
        fit(view.verdict.message, 700),
        "\n".join(alerts),
        " · ".join(links),
        f"![Coverage over time]({picture})" if view.windows and run_id else "",
    ]
    return "\n\n".join(filter(None, paragraphs))


def run_note(view: SeriesView, *, version_link: str | None, report_link: str, drift_link: str | None) -> str:
    """Return the series run's description. MLflow folds it to four lines, so the links come first."""
    links = _report_links(report_link, drift_link)
    if version_link:
        links.append(f"[Model version: {fit(abridge(view.title), 480)}]({address(version_link)})")
    paragraphs = [f"**{view.verdict.word}** · {' · '.join(links)}", fit(view.verdict.message, 700)]
    return "\n\n".join([*paragraphs, *(fit(each, 300) for each in view.controls[:_CONTROLS_SHOWN])])


def _report_links(report_link: str, drift_link: str | None) -> list[str]:
    drift = [f"[Evidently's page on drift]({address(drift_link)})"] if drift_link else []
    return [f"[Open the report]({address(report_link)})", *drift]


def superseded_note(report_link: str) -> str:
    return f"**Superseded:** this series was restated. [Open the current report]({address(report_link)})"


def fit(text: str, limit: int) -> str:
    """Return text escaped, and cut so that the result is within ``limit``."""
    keep = limit
    while len(escaped := escape(clip(text, keep))) > limit:
        keep = keep * limit // len(escaped)
    return escaped


def address(link: str) -> str:
    return quote(link, safe="/#?&=:%")
