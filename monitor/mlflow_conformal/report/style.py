"""The colours of every picture, and matplotlib figures that leave the caller's settings alone."""

import io
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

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
UNSERVED_SPAN = "#d5d9dd"
AREA_OPACITY = 0.55

FONT = "DejaVu Sans"
FONT_SIZE = 9
_DOTS_PER_INCH = 110


def new_figure(width: float = 7.0, height: float = 3.6) -> "Figure":
    """Return an empty white figure, sized in inches, that pyplot does not know of."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=_DOTS_PER_INCH, facecolor="white")
    figure.set_layout_engine("none")
    FigureCanvasAgg(figure)
    return figure


def style_axes(axes: "Axes") -> "Axes":
    """Give axes the look that all pictures share, and return them."""
    axes.set_facecolor("white")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(colors=MUTED, labelsize=FONT_SIZE, labelfontfamily=FONT, length=3)
    axes.grid(True, axis="y", color=GRID)
    for label in (axes.xaxis.label, axes.yaxis.label):
        label.set(color=MUTED, fontsize=FONT_SIZE, fontfamily=FONT)
    return axes


def png(figure: "Figure") -> bytes:
    """Return a figure as PNG. The same figure gives the same bytes."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    buffer = io.BytesIO()
    # Unlike savefig, this draws once and ignores the caller's savefig settings.
    FigureCanvasAgg(figure).print_png(  # type: ignore[no-untyped-call]
        buffer, metadata={"Software": None}, pil_kwargs={"compress_level": 3}
    )
    return buffer.getvalue()


def plain(text: str, limit: int = 80) -> str:
    r"""Return a user's text so that matplotlib draws it as it is, cut to about ``limit`` characters.

    >>> print(plain("$x$ é 東"))
    \$x\$ é \u6771
    """
    drawn = drawable(text)
    if len(drawn) > limit:
        drawn = f"{drawn[: limit // 2]}…{drawn[-(limit // 2) :]}"
    # A legend leaves out any label that starts with an underscore.
    return ("\u200b" if drawn.startswith("_") else "") + drawn.replace("$", r"\$")


def drawable(text: str) -> str:
    """Spell each character that the font lacks by its code, so that distinct names stay distinct."""
    return "".join(each if _can_draw(each) else ascii(each)[1:-1] for each in text)


def font_file() -> str:
    import matplotlib

    return f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf"


def _can_draw(character: str) -> bool:
    return character.isprintable() and (character.isascii() or ord(character) in _glyphs())


@cache
def _glyphs() -> frozenset[int]:
    from matplotlib import ft2font

    return frozenset(ft2font.FT2Font(font_file()).get_charmap())
