"""The colours of every picture, and users' text as matplotlib and Markdown must be given it."""

import contextlib
import html
import io
import re
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from mlflow_conformal.text import clip, showable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.font_manager import FontProperties

INK = "#1f272d"
MUTED = "#5a6b78"
GRID = "#e3e8ec"
BLUE = "#1b6ca8"
GREY = "#8a98a4"
GREEN = "#1d7a46"
AMBER = "#a85d00"
RED = "#c0262d"
PURPLE = "#7b4ea3"
WHISKER = "#9db4c6"
BAND = "#bfdcf0"
ALERT_SPAN = "#f8cfcb"
OVER_SPAN = "#f7e3b5"
AREA_OPACITY = 0.55

FONT = "DejaVu Sans"
FONT_SIZE = 9
NO_FONT = "□ is a letter that no font here can draw. Install one, such as Noto Sans."
PNG_SETTINGS: dict[str, Any] = {"metadata": {"Software": None}, "pil_kwargs": {"compress_level": 3}}
_DOTS_PER_INCH = 110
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


def new_figure(width: float = 7.0, height: float = 3.6) -> "Figure":
    """Return an empty white figure, sized in inches, that pyplot does not know of."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=_DOTS_PER_INCH, facecolor="white")
    figure.set_layout_engine("none")
    FigureCanvasAgg(figure)
    return figure


def png(figure: "Figure") -> bytes:
    """Return a figure as PNG. The same figure gives the same bytes."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    buffer = io.BytesIO()
    # Unlike savefig, this draws once and ignores the caller's savefig settings.
    FigureCanvasAgg(figure).print_png(buffer, **PNG_SETTINGS)  # type: ignore[no-untyped-call]
    return buffer.getvalue()


def plain(text: str, limit: int = 80) -> str:
    r"""Return a user's text so that matplotlib draws it as it is, cut to about ``limit`` characters.

    >>> print(plain("$x$ é"))
    \$x\$ é
    """
    drawn = drawable(text)
    if not can_draw(text):
        # So that distinct names stay distinct.
        drawn += f" (U+{' '.join(f'{ord(each):X}' for each in showable(text) if not _family_with(each))})"
    if len(drawn) > limit:
        drawn = f"{drawn[: limit // 2]}…{drawn[-(limit // 2) :]}"
    # A legend leaves out any label that starts with an underscore.
    return ("\u200b" if drawn.startswith("_") else "") + drawn.replace("$", r"\$")


def drawable(text: str) -> str:
    """Return text with a box for each letter that no font of this machine has."""
    return "".join(each if _family_with(each) else "□" for each in showable(text))


def can_draw(text: str) -> bool:
    return drawable(text) == showable(text)


def font_for(text: str, size: float = FONT_SIZE) -> "FontProperties":
    """Return our font, backed by those of this machine that have the letters which it lacks."""
    from matplotlib.font_manager import FontProperties

    families = dict.fromkeys([FONT, *filter(None, map(_family_with, text))])
    return FontProperties(family=list(families), style="normal", weight="normal", size=size)


@cache
def _family_with(letter: str) -> str | None:
    from matplotlib import font_manager, ft2font

    if font_manager.get_font(font_manager.findfont(font_for(""))).get_char_index(ord(letter)):
        return FONT
    for path in sorted(font_manager.findSystemFonts(), key=lambda path: ("Regular" not in path, path)):
        # matplotlib cannot use every font, such as one of coloured emoji.
        with contextlib.suppress(OSError, RuntimeError):
            if (font := ft2font.FT2Font(path)).get_char_index(ord(letter)):
                font_manager.fontManager.addfont(path)
                return font.family_name
    return None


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
