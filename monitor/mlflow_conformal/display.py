"""How a result shows itself: in one line at a prompt, and with its main picture in a notebook."""

from collections.abc import Iterable, Sequence
from html import escape

from mlflow_conformal.text import clip, one_line


class Displayed:
    """A result with a headline, and perhaps notes, a table and a picture. Its dataclass makes no ``repr``."""

    def _headline(self) -> str:
        raise NotImplementedError

    def _remarks(self) -> Iterable[str]:
        return getattr(self, "notes", ())

    def _rows(self) -> Sequence[Sequence[str]]:
        """Return a table's headers, and then its rows."""
        return ()

    def _picture(self) -> str:
        """Return markup that holds the picture itself."""
        return ""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {clip(one_line(self._headline()), 300)}>"

    def _repr_html_(self) -> str:
        rows = (f"<tr>{_each('td' if at else 'th', row)}</tr>" for at, row in enumerate(self._rows()))
        headline, table = f"<p><b>{escape(self._headline())}</b></p>", f"<table>{''.join(rows)}</table>"
        return f"<div>{headline}{self._picture()}{table}{_each('p', self._remarks())}</div>"


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(
        f'<{tag} style="text-align:left;padding-right:1em">{escape(text)}</{tag}>' for text in texts
    )
