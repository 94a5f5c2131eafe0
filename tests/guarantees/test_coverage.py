"""Coverage on exchangeable rows, averaged over calibration sets."""

import numpy as np
import pytest

from mlflow_conformal import calibrate
from mlflow_conformal.model.conformal import evaluate
from tests.support.echo_models import SETUPS, example, keywords, outcomes_of

DRAWS, HELD, FRESH = 16, 450, 800
GUARANTEED = [setup for setup in SETUPS if setup[1] != "kernel"] + [
    (task, method, "lac", recalibration)
    for task, recalibration in (("binary", "auto"), ("multiclass", None), ("multiclass", "isotonic"))
    for method in ("split", "mondrian")
]


def trials(setup, draws=DRAWS, held=HELD):
    """Yield a model, fresh rows and their outcomes, for each of several calibration sets."""
    base, X, y = example(setup[0], draws * (held + FRESH), seed=1)
    for start in range(0, len(X), held + FRESH):
        old, new = slice(start, start + held), slice(start + held, start + held + FRESH)
        model = calibrate(base, X[old], y[old], reference_rows=0, **keywords(*setup))
        yield model, X[new], outcomes_of(model, X[new], y[new])


def noise(calibration_rows, fresh_rows, draws=DRAWS):
    """Three standard errors of mean coverage."""
    return 3 * np.sqrt(0.09 * (1 / calibration_rows + 1 / fresh_rows) / draws)


@pytest.mark.parametrize("setup", GUARANTEED, ids=str)
def test_coverage_is_one_minus_alpha(setup):
    task, method = setup[:2]
    models, frames, outcomes = zip(*trials(setup), strict=True)
    covered = np.concatenate([each.covered for each in outcomes])
    n = models[0].spec.reference.n_calibration
    ties = np.mean([model.spec.reference.tie_share for model in models])
    rounding = (3 if method == "mondrian" else 1) / n
    assert 0.9 - noise(n, FRESH) <= covered.mean() <= 0.9 + rounding + ties + noise(n, FRESH)
    if method == "mondrian":
        by_column = task == "regression"
        groups = np.concatenate(
            [each["region"] for each in frames] if by_column else [each.truth for each in outcomes]
        )
        for group in np.unique(groups):
            share = np.mean(groups == group)
            assert covered[groups == group].mean() >= 0.9 - noise(n * share, FRESH * share)


@pytest.mark.parametrize(
    "setup", [("binary", "split", "lac", "isotonic"), ("regression", "localized", "absolute")], ids=str
)
def test_fitted_parts_do_not_cost_coverage_on_few_rows(setup):
    coverage = np.mean([outcomes.covered.mean() for *_, outcomes in trials(setup, draws=100, held=40)])
    assert coverage >= 0.9 - noise(20, FRESH, draws=100)


def test_the_kernels_reference_foretells_its_coverage():
    models, _, outcomes = zip(*trials(("regression", "kernel", "absolute")), strict=True)
    foretold = np.mean([model.spec.reference.summary.total.coverage for model in models])
    assert np.mean([each.covered for each in outcomes]) == pytest.approx(foretold, abs=noise(HELD, FRESH))


@pytest.mark.parametrize("setup", [setup for setup in SETUPS if setup[0] == "regression"], ids=str)
def test_coverage_is_near_nominal_at_every_level(setup):
    base, X, y = example("regression", 6000)
    model = calibrate(base, X[:3000], y[:3000], **keywords(*setup))
    assert evaluate(model, X[3000:], y[3000:]).metrics["calibration/ece"] < 0.025


def worst_group_gap(method, score):
    _, frames, outcomes = zip(*trials(("regression", method, score), draws=8, held=2000), strict=True)
    fifths = np.concatenate([(frame["x"] * 5).astype(int) for frame in frames])
    covered = np.concatenate([each.covered for each in outcomes])
    return np.abs(np.bincount(fifths, covered) / np.bincount(fifths) - 0.9).max()


@pytest.mark.parametrize(
    ("method", "score"), [("localized", "absolute"), ("split", "normalized"), ("split", "cqr")]
)
def test_adaptive_methods_halve_the_worst_groups_gap(method, score):
    assert worst_group_gap(method, score) <= worst_group_gap("split", "absolute") / 2
