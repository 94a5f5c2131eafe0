"""Whether the labels that have come can speak for all the rows. The monitor and the gate ask alike."""

import numpy as np

from mlflow_conformal.stats.metrics.summary import Summary

MIN_LABEL_SHARE = 0.5
# Three standard deviations, on one side.
_CHANCE = 0.00135


def scarce_classes(before: Summary, now: Summary, by: float = 0.5) -> set[str]:
    """Return the classes whose share of the labels is below that ``before`` by a part ``by``, or more."""
    return set(_lacking(before, now, now.labels.size, by))


def unlabelled_classes(before: Summary, now: Summary) -> set[str]:
    """Return the classes that are scarce among all rows, where rows without a label could be much of that."""
    total = now.labels
    rows = total.size * total.weight / total.labelled_weight if total.labelled else total.rows
    return {name for name, lack in _lacking(before, now, rows, 0.5).items() if rows - total.size > lack / 2}


def _lacking(before: Summary, now: Summary, rows: float, by: float) -> dict[str, float]:
    """Return how many of ``rows`` each class is short of, if Fisher's exact test rules out luck."""
    lacking, sizes, known = {}, now.class_sizes, before.labels.size
    for name, then in before.class_sizes.items():
        expected, found = then / known * rows, sizes.get(name, 0.0)
        if found < (1 - by) * expected:
            from scipy.stats import fisher_exact

            table = np.rint([[found, rows - found], [then, known - then]]).astype(np.int64)
            chance = fisher_exact(table, alternative="less").pvalue
            if chance * (len(before.by_class) - 1) < _CHANCE:
                lacking[name] = expected - found
    return lacking
