"""How a series reads its input. Its first job settles that, and later ones need not say it again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

_FORMS = {"features": "the model's features", "outputs": "raw outputs", "served": "served answers"}


@dataclass(frozen=True)
class Reading:
    """``columns`` maps our name for each output to the input's."""

    form: Literal["features", "outputs", "served"]
    columns: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        """Return it in words.

        >>> str(Reading("served", {"lower": "lo", "upper": "hi"}))
        "served answers, from 'lo' and 'hi'"
        """
        names = [repr(each) for each in dict.fromkeys(self.columns.values())]
        listed = (
            " and ".join(names) if len(names) < 5 else f"{', '.join(names[:3])} and {len(names) - 3} more"
        )
        return f"{_FORMS[self.form]}, from {listed}" if names else _FORMS[self.form]
