"""accept_improvement passes a surely better candidate against a failing incumbent, and nothing else."""

import pytest

import mlflow_conformal as mc
from mlflow_conformal.gating.checks import stored_policy
from mlflow_conformal.options.versions import Policy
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
    covered = [
        ROWS.y.between(*at(each).predict(ROWS)[["lower", "upper"]].T.values) for each in (SHORT, FAILING)
    ]
    gain, found = 1.0 * covered[0] - covered[1], checks["improvement"]
    assert (found.value, found.limit) == pytest.approx((gain.mean(), 0.01))
    assert found.high - found.value == pytest.approx(1.96 * gain.sem(), rel=1e-3)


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


def test_a_gain_of_a_few_points_shows_when_it_is_paired():
    assert examine(ROWS[:800], at(SHORT), at(0.72), accept_improvement=True)[0] == "pass"


@pytest.mark.parametrize("rows", [150, 50_000])
def test_a_candidate_that_is_no_closer_does_not_pass(rows):
    data = draw("regression", rows, 51)
    for noise in (SHORT, SHORT + 0.005, FAILING):
        assert examine(data, at(noise), at(SHORT), accept_improvement=True)[0] != "pass"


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
