"""accept_improvement passes a surely better candidate against a failing incumbent, and nothing else."""

import numpy as np
import pytest

import mlflow_conformal as mc
from mlflow_conformal.gating.absolute import absolute_checks
from mlflow_conformal.gating.policy import for_candidate, stored_policy
from mlflow_conformal.gating.relative import relative_checks, with_improvement
from mlflow_conformal.options.gating import Policy
from mlflow_conformal.stats.metrics.comparison import Comparison
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.stats.metrics.tally import Tally
from tests.support.candidates import conformal, draw, examine
from tests.support.registries import gate_database, register, registry  # noqa: F401

ROWS = draw("regression", 2000, 50)
# Calibrated at these levels of noise, a model covers about 90%, 81% and 56% of the rows.
SOUND, SHORT, FAILING = 1.0, 0.8, 0.47


def at(noise, seed=1, **keywords):
    return conformal("regression", seed, noise=noise, **keywords)


def test_a_short_candidate_replaces_a_failing_incumbent_only_when_asked():
    assert examine(ROWS, at(SHORT), at(FAILING))[0] == "fail"
    ruling, checks = examine(ROWS, at(SHORT), at(FAILING), accept_improvement=True)
    assert (ruling, "--accept-improvement" in checks["coverage"].message) == ("pass", True)
    assert checks["improvement"].value == pytest.approx(0.81, abs=0.02)
    assert checks["improvement"].limit == pytest.approx(0.58, abs=0.03)


@pytest.mark.parametrize(
    ("incumbent", "policy", "blocking"),
    [
        (None, {}, "coverage"),
        (SOUND, {}, "coverage"),
        (SHORT, {}, "coverage"),
        (FAILING, {"min_rows": 3000}, "coverage"),
        (FAILING, {"min_coverage": 0.85}, "min_coverage"),
        (FAILING, {"max_width": 2}, "max_width"),
        (FAILING, {"segment": "region"}, "coverage[region=EU]"),
    ],
)
def test_every_other_refusal_stands(incumbent, policy, blocking):
    ruling, checks = examine(ROWS, at(SHORT), incumbent and at(incumbent), accept_improvement=True, **policy)
    assert (ruling, checks[blocking].decision) == ("fail", "fail")


def test_a_candidate_on_target_is_judged_as_without_it():
    assert examine(ROWS, at(SOUND), at(FAILING), accept_improvement=True) == examine(
        ROWS, at(SOUND), at(FAILING)
    )


def improvements(ours, theirs, rows, trials=400):
    """Count passes on separate rows for each model, which is the noisiest that a comparison can be."""
    reference, rng, passes = at(SOUND).spec.reference, np.random.default_rng(0), 0
    policy = for_candidate(Policy(accept_improvement=True), reference)
    for covered in rng.binomial(rows, [ours, theirs], (trials, 2)).tolist():
        summary, comparison = (
            Summary(Tally(rows, rows, covered[0])),
            Comparison(Tally(rows, rows, covered[1])),
        )
        coverage = next(absolute_checks(summary, reference, policy))
        improvement = next(relative_checks(comparison, summary, reference, policy))
        passes += with_improvement([coverage, improvement])[0].decision == "pass"
    return passes / trials


@pytest.mark.parametrize("rows", [150, 2000, 50_000])
def test_a_candidate_that_is_no_closer_hardly_ever_passes(rows):
    assert improvements(0.7, 0.7, rows) <= 0.01
    assert improvements(0.65, 0.7, rows) == 0
    assert improvements(0.81, 0.56, rows) >= 0.95


@pytest.mark.usefixtures("registry")
def test_the_record_says_so_and_a_retry_returns_it():
    model, noisy = register("short", "good", "equal"), draw("regression", 4000, 7, noise=1.25)
    model.gate(1, override="The first.")
    assert not model.gate(2, noisy)
    first = model.gate(2, noisy, accept_improvement=True)
    assert (first.promoted, first.policy["accept_improvement"], model.holder) == (True, True, "2")
    assert "passed as an improvement" in first.to_markdown()
    again = model.gate(2, noisy, accept_improvement=True)
    assert (again.repeated, again.exit_code, again.run_id) == (True, 0, first.run_id)
    assert not model.gate(2, noisy[1:], accept_improvement=True)
    assert not model.gate(3, noisy, accept_improvement=True)


def test_a_policy_without_it_is_stored_as_ever_and_one_without_a_comparison_is_refused():
    assert set(stored_policy(Policy(accept_improvement=True))) - set(stored_policy(Policy())) == {
        "accept_improvement"
    }
    assert len(stored_policy(Policy())) == 14
    with pytest.raises(mc.InputError, match="needs the comparison"):
        mc.gate("models:/m/1", ROWS, accept_improvement=True, compare=False)
