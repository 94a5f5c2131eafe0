"""A user's text and addresses, escaped for the Markdown of GitHub and MLflow."""

import html
import re
from urllib.parse import quote

from mlflow_conformal.text import clip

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


def fit(text: str, limit: int) -> str:
    """Return text escaped, and cut so that the result is within ``limit``."""
    keep = limit
    while len(escaped := escape(clip(text, keep))) > limit:
        keep = keep * limit // len(escaped)
    return escaped


def address(link: str) -> str:
    return quote(link, safe="/#?&=:%")
