"""The report's lines on silences, excluded days and retirement, which can change between jobs."""

import html
import re
from collections.abc import Sequence

from mlflow_conformal.text import showable

_BANNER = re.compile(r'(<body[^>]*>)(?:<aside id="controls".*?</aside>)?', re.DOTALL)
# Inline, since the page may have been drawn by a release whose style sheet has no rule for it.
_STYLE = "margin:0 0 10px;padding:3px 12px;background:#eef1f4;color:#1f272d;overflow-wrap:anywhere"


def with_banner(page: str, sentences: Sequence[str]) -> str:
    """Return a report with these sentences at its top, each first word in bold, in place of any it had."""
    parts = (html.escape(showable(each)).partition(" ") for each in sentences)
    lines = "".join(f'<div style="margin:3px 0"><b>{word}</b> {rest}</div>' for word, _, rest in parts)
    banner = f'<aside id="controls" style="{_STYLE}">{lines}</aside>' if lines else ""
    return _BANNER.sub(lambda found: found[1] + banner, page, count=1)
