"""The report's lines on silences, excluded days and retirement, which can change between jobs."""

import html
import re
from collections.abc import Sequence

from mlflow_conformal.text import showable

_BANNER = re.compile(r'(<body[^>]*>)(?:<aside id="controls".*?</aside>)?', re.DOTALL)
# Inline, since the page may have been drawn by a release whose style sheet has no rule for it.
_STYLE = "margin:0 0 10px;padding:6px 12px;border-left:4px solid #5f6b76;background:#eef1f4;color:#1f272d"


def with_banner(page: str, sentences: Sequence[str]) -> str:
    """Return a report with these sentences at its top, in place of any that it had."""
    lines = "".join(
        f'<div style="overflow-wrap:anywhere">{html.escape(showable(each))}</div>' for each in sentences
    )
    banner = f'<aside id="controls" style="{_STYLE}">{lines}</aside>' if lines else ""
    return _BANNER.sub(lambda found: found[1] + banner, page, count=1)
