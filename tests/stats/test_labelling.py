"""Whether the labels speak for all the rows."""

import numpy as np

from mlflow_conformal.stats.metrics.summary import Summary, scarce_classes, unlabelled_classes
from mlflow_conformal.stats.metrics.tally import Tally


def labels(*counts, blank=0):
    by_class = {str(at): Tally(int(rows), int(rows)) for at, rows in enumerate(counts) if rows}
    return Summary(total=sum(by_class.values(), Tally(blank)), by_class=by_class)


def test_a_class_that_is_absent_or_has_no_labels_is_named():
    before = labels(900, 100)
    assert scarce_classes(before, labels(900, 0)) == {"1"}
    assert unlabelled_classes(before, labels(900, 0)) == set()
    assert unlabelled_classes(before, labels(900, 0, blank=100)) == {"1"}
    assert scarce_classes(labels(495, 5), labels(5000, 0)) == {"1"}


def test_chance_and_a_small_shift_name_no_class():
    assert not scarce_classes(labels(900, 100), labels(20, 0))
    assert not scarce_classes(labels(900, 100), labels(9300, 700))
    assert scarce_classes(labels(900, 100), labels(9500, 500), by=0.05) == {"1"}
    assert scarce_classes(labels(3560, 440), labels(180, 80), by=0.05) == {"0"}
    rng, shares = np.random.default_rng(0), np.full(300, 1 / 300)
    draws = ([labels(*rng.multinomial(6000, shares)) for _ in range(2)] for _ in range(100))
    assert sum(bool(scarce_classes(*pair)) for pair in draws) <= 1
