"""Markdown for a registered model's page: what it serves, and who held each alias, when and why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal
from urllib.parse import quote

from mlflow_conformal import names
from mlflow_conformal.report.markdown import address, fit
from mlflow_conformal.text import counted, when

_SERVED_SHOWN = 4
# Beside those, as many as leave about a thousand characters to the model's owner.
_TERMS_SHOWN = 8


@dataclass(frozen=True)
class Term:
    """A time during which ``version`` held an alias, or with None nobody did.

    For a move by hand, ``since`` is when a job noticed it. ``link`` opens the gate's record, and ``reason``
    is what somebody typed.
    """

    version: str | None
    how: Literal["promote", "rollback", "hand"]
    since: datetime | None = None
    by: str | None = None
    reason: str | None = None
    link: str | None = None


@dataclass(frozen=True)
class InUse:
    """A served version's stream, the ``word`` for how it stands, and the ``link`` to its report."""

    version: str
    aliases: Sequence[str]
    stream: str
    word: str
    link: str | None

    @property
    def title(self) -> str:
        stream = "" if self.stream == names.DEFAULT_STREAM else f", stream {self.stream}"
        return f"v{self.version}{f' ({joined})' if (joined := ', '.join(self.aliases)) else ''}{stream}"


def model_block(word: str, served: Sequence[InUse], picture: tuple[str, str] | None) -> str:
    """Return how the model stands, and a ``picture`` given by run and path. No figure makes it go stale."""
    lines = [
        f"- {fit(each.title, 120)}: " + (f"[{each.word}]({address(each.link)})" if each.link else each.word)
        for each in served[:_SERVED_SHOWN]
    ]
    if others := len(served) - len(lines):
        lines.append(f"- and {others:,} more, none of them worse")
    source = picture and f"get-artifact?path={picture[1]}&run_uuid={quote(picture[0], safe='')}"
    shown = f"![Coverage across versions]({source})" if source else ""
    return "\n\n".join(filter(None, [f"**Conformal monitor: {word}**", "\n".join(lines), shown]))


def terms_shown(aliases: int) -> int:
    """Return how many of each alias's latest terms the story has room for."""
    return max(_TERMS_SHOWN // max(aliases, 1), 2)


def story_block(terms: Mapping[str, Sequence[Term]], left_out: int) -> str:
    """Return each alias's ``terms``, the newest first. It is a list, as MLflow gives a table no margins."""
    rows = [
        f"- **{fit(alias, 60)}: {f'v{term.version}' if term.version else 'no version'}**"
        f"{_span(term, successor)}. {_why(term)}"
        for alias, held in terms.items()
        for term, successor in reversed(list(zip(held, [*held[1:], None], strict=True)))
    ]
    more = f"The model's experiment has the gate's records of {counted(left_out, 'earlier move')}."
    return "\n\n".join(
        filter(None, ["**History of the aliases** (times in UTC)", "\n".join(rows), more if left_out else ""])
    )


def replaced_block(successors: Mapping[str, Term]) -> str:
    """Return, for a version's page, what took each alias that it has lost."""
    paragraphs = []
    for alias, term in successors.items():
        opening = f"**Replaced by v{term.version}** as" if term.version else "**Lost the alias**"
        time = f", {_began(term.since, term)} UTC" if term.since else ""
        paragraphs.append(f"{opening} {fit(alias, 60)}{time}. {_why(term)}")
    return "\n\n".join(paragraphs)


def _span(term: Term, successor: Term | None) -> str:
    if successor is None:
        return f" since {_began(term.since, term)}" if term.since else ""
    start = f" from {_began(term.since, term)}" if term.since else ""
    return start + (f" until {_began(successor.since, successor)}" if successor.since else "")


def _began(time: datetime, term: Term) -> str:
    return ("before " if term.how == "hand" else "") + when(time, "UTC", clock=True, short=True)


def _why(term: Term) -> str:
    if term.how == "hand":
        return f"{'Set' if term.version else 'Removed'} by hand, without the gate."
    passed = "Promoted by override" if term.reason else "Passed the gate"
    what = "Rolled back" if term.how == "rollback" else passed if term.link else "Promoted by the gate"
    linked = f"[{what}]({address(term.link)})" if term.link else what
    by = f" ({fit(term.by, 40)})" if term.by else ""
    return f"{linked}{by}{f': {fit(term.reason, 160)}' if term.reason else '.'}"
