"""What a decision says first, and that what it says would pass does."""

import re
from dataclasses import replace

import mlflow
import pytest

from mlflow_conformal.cli.versions import print_decision
from mlflow_conformal.gating.checks import rule_on, with_rows_needed
from mlflow_conformal.stats.metrics.margins import Days, Estimate
from tests.support.candidates import ONE, conformal, draw, examine
from tests.support.registries import gate_database, register, registry  # noqa: F401


@pytest.mark.parametrize(
    ("task", "made", "policy", "name"),
    [
        ("regression", {"noise": 0.7}, {}, "coverage"),
        ("regression", {"noise": 0.7}, {"segment": "region"}, "coverage[region=EU]"),
        ("regression", {}, {"min_coverage": 0.95}, "min_coverage"),
        ("regression", {}, {"max_width": 1}, "max_width"),
        ("regression", {"features": ONE}, {}, "width"),
        ("binary", {"features": ONE}, {}, "brier"),
        ("binary", {"features": ONE}, {}, "set_size"),
        ("binary", {}, {"max_brier": 0.01}, "max_brier"),
        ("binary", {}, {"max_full_share": 0.01}, "informative"),
    ],
)
def test_the_setting_that_a_failed_check_names_passes_it_and_a_tighter_one_does_not(task, made, policy, name):
    models, rows = (conformal(task, 3, **made), conformal(task, 1)), draw(task, 2000, 0)
    check = examine(rows, *models, **policy)[1][name]
    assert check.decision == "fail"
    flag, value = re.search(r"set --([a-z-]+) ([\d.]+)\.$", check.message).groups()
    tighter = float(value) * (1.05 if flag == "min-coverage" else 0.89)
    for setting, passes in ((value, True), (tighter, False)):
        again = examine(rows, *models, **{**policy, flag.replace("-", "_"): setting})[1][name]
        assert (again.decision == "pass") == passes


def test_accept_improvement_is_named_only_where_it_would_pass():
    rows, short = draw("regression", 2000, 0), conformal("regression", 3, noise=0.8)
    for noise, helps in ((0.4, True), (0.8, False), (1.0, False)):
        incumbent = conformal("regression", 4, noise=noise)
        ruling, checks = examine(rows, short, incumbent)
        assert (ruling, "--accept-improvement" in checks["coverage"].message) == ("fail", helps)
        assert (examine(rows, short, incumbent, accept_improvement=True)[0] == "pass") == helps


def coverage(covered, rows):
    return rule_on("coverage", Days().rate("", covered, rows, None), "at least", 0.87, "", "Mend it.")


@pytest.mark.parametrize("covered", range(420, 455, 3))
def test_more_rows_are_asked_for_only_if_that_many_like_them_would_pass(covered):
    (check,) = with_rows_needed([coverage(covered, 500)])
    assert ("rows are needed" in check.message) == (check.rows_needed is not None)
    if check.decision == "insufficient":
        many = coverage(covered * 10**4, 500 * 10**4)
        assert (
            (many.decision == "pass") == (check.rows_needed is not None) == ("Mend it." not in check.message)
        )


@pytest.mark.parametrize("other", [coverage(300, 500), coverage(430, 500)], ids=["failed", "would fail"])
def test_no_rows_are_asked_for_beside_a_check_that_they_would_not_mend(other):
    checks = with_rows_needed([coverage(445, 500), replace(other, name="min_coverage")])
    assert [(each.rows_needed, "are needed" in each.message) for each in checks] == [(None, False)] * 2


def test_an_end_that_rounds_to_its_limit_gets_more_digits():
    check = rule_on("coverage", Estimate(0.88, 0.86996, 0.89, 4000, 0.3), "at least", 0.87, "")
    assert check.message == "The low end of its 95% interval, 86.996%, is below the limit of 87.000%."


def test_the_page_the_run_and_the_terminal_open_with_the_failed_check(registry, capsys):  # noqa: F811
    model = register("good", "worse")
    assert model.gate(1).why == "Every check passed."
    refusal = model.gate(2)
    assert re.fullmatch(
        r"The check width failed\. The mean width is [\d.]+ against the incumbent's [\d.]+, a difference of "
        r"\+[\d.]+\. Even the low end of the difference's 95% interval, .* set --width-margin [\d.]+\.",
        refusal.why,
    )
    capsys.readouterr()
    print_decision(refusal)
    terminal = capsys.readouterr().out
    page = mlflow.artifacts.load_text(f"runs:/{refusal.run_id}/decision.md")
    for text in (terminal, page, mlflow.get_run(refusal.run_id).data.tags["mlflow.note.content"]):
        headline, why = text.split("\n\n")[:2]
        assert "was refused" in headline and why.startswith("The check width failed.")
    assert re.search(r"Limit\nwidth +fail +\+[\d.]+ vs incumbent .* high end <= \+[\d.]+\n", terminal)
    assert page.index("| width |") < page.index("| coverage |")
    assert refusal.checks[0].name == "coverage"


def test_a_description_of_many_long_names_fits_in_a_tag(registry):  # noqa: F811
    rows = draw("regression", 4000, 100).assign(region=lambda rows: (rows.index % 9).astype(str) + "<" * 200)
    refusal = register("short").gate(1, rows, segment="region", override="<" * 900)
    description = mlflow.get_run(refusal.run_id).data.tags["mlflow.note.content"]
    assert len(description.encode()) < 5000 and "The check coverage failed." in description


def test_a_candidate_that_would_need_far_more_rows_is_told_of_another_way():
    rows = draw("regression", 2000, 0)
    checks = [examine(rows, conformal("regression", 3, noise=n / 100))[1]["coverage"] for n in range(86, 101)]
    told = [check for check in checks if "may mend that" in check.message]
    assert told == [check for check in checks if (check.rows_needed or 0) > 10_000]
    assert told and {check.decision for check in told} == {"insufficient"}
