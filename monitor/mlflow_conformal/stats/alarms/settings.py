"""How large a change must be to matter, and how sure the alarms must be of it."""

import math
from dataclasses import dataclass
from numbers import Real

from mlflow_conformal.errors import InputError

_WIDEST_TOLERANCE = 0.5


def checked_number(name: str, value: object, *, below: float, zero: bool, example: float) -> float:
    """Return ``value`` as a float if it is positive, or an allowed ``zero``, and ``below`` its limit."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < below or (zero and number == 0)):
        rule = ("at least 0" if zero else "above 0") + (f" and below {below:g}" if below < math.inf else "")
        raise InputError(f"{name} must be a number {rule}, got {value!r}. Try {example}.")
    return number


@dataclass(frozen=True)
class AlarmSettings:
    """``tolerance`` is in coverage (None: ``alpha / 5``); the other two are shares of calibration's value."""

    tolerance: float | None = None
    width_tolerance: float = 0.1
    brier_tolerance: float = 0.1
    false_alarm: float = 0.05

    def __post_init__(self) -> None:
        if self.tolerance is not None:
            tolerance = checked_number("tolerance", self.tolerance, below=1, zero=True, example=0.02)
            # Taken for a floor, such a value would leave the alarm unable to fire.
            if tolerance > _WIDEST_TOLERANCE:
                raise InputError(
                    f"tolerance must be {_WIDEST_TOLERANCE} or less, got {tolerance}. It is a change in "
                    "coverage, not a level: with a target of 90%, 0.05 lets 85% pass."
                )
        checked_number("width_tolerance", self.width_tolerance, below=math.inf, zero=True, example=0.1)
        checked_number("brier_tolerance", self.brier_tolerance, below=math.inf, zero=True, example=0.1)
        checked_number("false_alarm", self.false_alarm, below=1, zero=False, example=0.05)

    def coverage_tolerance(self, alpha: float) -> float:
        return alpha / 5 if self.tolerance is None else self.tolerance

    @property
    def calm_doubt(self) -> float:
        """The doubt at which a calm alarm fires, if it is not the one on under-coverage."""
        return self.false_alarm / 20

    @property
    def drift_tail(self) -> float:
        """The chance allowed to each way in which a width or calibration alarm can be wrong."""
        return self.false_alarm / 8
