import numpy as np
import pytest

from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.conformal.quantile import (
    GroupScores,
    conformal_quantile,
    score_levels,
    tied_beyond_rank,
)


@pytest.mark.parametrize(
    ("n", "alpha", "expected"), [(19, 0.2, 16), (149, 0.18, 123), (9, 0.1, 9), (99, np.float32(0.01), 99)]
)
def test_rank_is_exact(n, alpha, expected):
    assert conformal_quantile(np.arange(n, 0, -1), alpha=alpha) == expected


def test_too_few_scores_are_refused_with_the_number_needed():
    with pytest.raises(InputError, match="at least 9 calibration rows, got 5"):
        conformal_quantile(np.arange(1.0, 6.0), alpha=0.1)


@pytest.mark.parametrize("alpha", [0, 1, -0.1, 90, float("nan"), "0.1", True, None])
def test_alpha_must_be_a_rate(alpha):
    with pytest.raises(InputError, match="between 0 and 1"):
        conformal_quantile(np.arange(100.0), alpha=alpha)


def test_a_missing_score_is_named():
    with pytest.raises(InputError, match="position 1"):
        conformal_quantile([1.0, np.nan, 2.0], alpha=0.5)


def test_ties_beyond_the_rank_are_counted():
    assert tied_beyond_rank(np.array([1.0] * 5 + [2.0] * 13 + [3.0]), 0.2) == 2


def test_a_row_is_covered_at_exactly_the_levels_above_its_own():
    scores, own = np.arange(1.0, 20.0), np.arange(0.5, 20.0, 0.5)
    for alpha in (0.05, 0.25, 0.5):
        covered = own <= conformal_quantile(scores, alpha=alpha)
        assert (covered == (score_levels(scores, own) < 1 - alpha)).all()


def test_small_and_absent_groups_take_the_pooled_threshold():
    scores = np.array([*range(1, 10), 50, 60, 70], dtype=float)
    groups = GroupScores.of(scores, np.array([0] * 9 + [1, 1, -1]), 3)
    assert groups.quantiles(scores, 0.2).tolist() == [8, 60, 60, 60]
