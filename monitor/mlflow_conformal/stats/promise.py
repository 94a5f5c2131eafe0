"""What a model promises. Each promise is one rate: of the rows that count, the share for which it is kept.

The rate goes by the name ``coverage`` in the code, and what it costs by the name ``width``. A decision is a
set that holds the one class to act on, or is empty. So it is kept where the set covers the label, and its
width is 1 where it acts.
"""

from dataclasses import dataclass

import numpy as np

from mlflow_conformal.stats.arrays import Bools, Floats


@dataclass(frozen=True)
class Promise:
    """``positive`` is the place of the class that recall and precision are of."""

    name: str = "coverage"
    positive: int | None = None

    @property
    def decides(self) -> bool:
        return self.name in ("recall", "precision", "accuracy")

    @property
    def is_quantile(self) -> bool:
        """Whether the rows that count are the same at every threshold, so that it is a conformal quantile."""
        return self.name not in ("precision", "accuracy")

    @property
    def side(self) -> str | None:
        """The only bound that a regressor gives, if it does not give both."""
        return self.name if self.name in ("upper", "lower") else None

    def counted(self, sets: Bools | None, truth: Floats) -> Bools:
        """Mark the rows that count. Those without a label never do."""
        if self.name == "recall":
            return np.asarray(truth == self.positive)
        return ~np.isnan(truth) if sets is None or self.is_quantile else ~np.isnan(truth) & sets.any(axis=1)

    def candidates(self, probabilities: Floats) -> Bools:
        """Mark the class that each row would be acted on as: the positive one, or else its likeliest."""
        place = probabilities.argmax(axis=1)[:, None] if self.positive is None else self.positive
        return np.broadcast_to(np.arange(probabilities.shape[1]) == place, probabilities.shape)

    @property
    def rate(self) -> str:
        """The rate's name in sentences, metrics and alerts."""
        return self.name if self.decides else "coverage"

    @property
    def cost(self) -> str:
        if self.decides:
            return "share of rows acted on"
        return "mean distance of the bound" if self.side else "mean width"

    @property
    def row(self) -> str:
        """The name of a row that counts."""
        if self.is_quantile:
            return "positive row" if self.decides else "labelled row"
        return "labelled action"

    def verb(self, *, past: bool = False) -> str:
        """Return the words between a model and its rate."""
        if not self.decides:
            return "covered" if past else "covers"
        return f"{'had' if past else 'has'} {'an' if self.name == 'accuracy' else 'a'} {self.name} of"


COVERAGE = Promise()
