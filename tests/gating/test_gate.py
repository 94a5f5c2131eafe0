"""The gate against a real registry."""

import json
import sqlite3
from contextlib import closing

import mlflow
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import mlflow_conformal as mc
from mlflow_conformal.gating import moves
from mlflow_conformal.store.aliases import bypassed_aliases
from tests.support.candidates import draw
from tests.support.registries import ROWS, gate_database, register, registry  # noqa: F401

pytestmark = pytest.mark.usefixtures("registry")


def break_once(monkeypatch, method, when=lambda *arguments: True):
    """Make the next such call to the store fail, as if the job had died there."""
    real = getattr(MlflowClient, method)

    def broken(self, *arguments, **keywords):
        if not when(*arguments):
            return real(self, *arguments, **keywords)
        monkeypatch.setattr(MlflowClient, method, real)
        raise MlflowException("the store went away")

    monkeypatch.setattr(MlflowClient, method, broken)


@pytest.mark.quick
def test_a_pass_moves_the_alias_and_is_recorded(monkeypatch):
    monkeypatch.setenv("MLFLOW_CONFORMAL_USER", "<b>ana</b>")
    model = register("good", "equal")
    MlflowClient().update_model_version(model.name, "2", "Our own words.")
    first, second = model.gate(1), model.gate(2)
    assert first and first.promoted and first.incumbent is None
    assert [check.name for check in second.checks] == [
        "coverage",
        "informative",
        "width",
        "leakage",
        "alerts",
    ]
    assert (second.decision, second.promoted, second.incumbent, model.holder) == (
        "pass",
        True,
        model.uri(1),
        "2",
    )

    stored = mlflow.artifacts.load_dict(f"runs:/{second.run_id}/decision.json")
    assert stored.pop("format_version") == 3 and stored.items() <= second.to_dict().items()
    assert (stored["decided_by"], stored["policy"]["coverage_margin"]) == ("<b>ana</b>", 0.03)
    assert "| coverage | pass |" in mlflow.artifacts.load_text(f"runs:/{second.run_id}/decision.md")
    run, version = model.records[-1], model.version(2)
    assert run.info.status == "FINISHED" and run.data.metrics["rows/labelled"] == 4000
    assert version.tags == {"conformal.gate": "pass", "conformal.gate_run_id": second.run_id}
    assert version.description.startswith("Our own words.") and "<b>" not in version.description
    assert f"runs/{second.run_id}/artifacts/decision.md" in version.description
    assert bypassed_aliases(model.name) == []


@pytest.mark.parametrize(
    ("kind", "rows", "ruling"),
    [("worse", 4000, "fail"), ("short", 4000, "fail"), ("equal", 60, "insufficient")],
)
def test_anything_else_leaves_the_alias_and_is_recorded_once(kind, rows, ruling):
    model = register("good", kind)
    model.move_by_hand(1)
    decision = model.gate(2, ROWS[:rows])
    assert not decision and (decision.decision, decision.promoted, model.holder) == (ruling, False, "1")
    again = model.gate(2, ROWS[:rows][::-1])
    assert again.to_dict() == {**decision.to_dict(), "repeated": True}
    assert len(model.records) == 1 and model.version(2).tags["conformal.gate"] == ruling


def test_a_retried_pass_makes_no_second_record_or_move(tmp_path):
    model = register("good", "equal")
    model.move_by_hand(1)
    decision = model.gate(2)
    ROWS.sample(frac=1, random_state=0).to_csv(tmp_path / "rows.csv", sep=";", decimal=",")
    assert model.gate(2, tmp_path / "rows.csv").to_dict() == {**decision.to_dict(), "repeated": True}
    assert len(model.records) == 1
    on_other_rows = model.gate(2, draw("regression", 4000, 101))
    assert on_other_rows.passed and not on_other_rows.promoted and len(model.records) == 2
    assert mc.rollback(model.name).model == model.uri(1)


def test_a_late_retry_does_not_take_the_alias_back():
    model = register("good", "equal")
    first, _, retry = model.gate(1), model.gate(2), model.gate(1)
    assert (retry.run_id, retry.repeated, retry.promoted, model.holder) == (first.run_id, True, False, "2")
    mc.rollback(model.name)
    assert model.gate(2).promoted and len(model.records) == 4


def test_a_retry_outlives_the_deletion_of_its_record():
    model = register("good")
    MlflowClient().delete_run(model.gate(1).run_id)
    assert model.gate(1).repeated and model.holder == "1"


def test_a_dry_run_writes_nothing(registry):  # noqa: F811
    def contents():
        with closing(sqlite3.connect(registry.removeprefix("sqlite:///"))) as database:
            return list(database.iterdump())

    model = register("good")
    before, decision = contents(), model.gate(1, dry_run=True)
    assert (decision.decision, decision.promoted, decision.run_id) == ("pass", False, None)
    assert contents() == before


def test_an_override_needs_a_reason_and_is_recorded_as_one():
    model = register("short", "good")
    for reason in ("", "  ", True):
        with pytest.raises(mc.InputError, match="reason"):
            model.gate(1, override=reason)
    decision = model.gate(1, override="Incident 12")
    assert (decision.decision, decision.promoted, decision.override, model.holder) == (
        "fail",
        True,
        "Incident 12",
        "1",
    )
    assert model.version(1).tags["conformal.gate"] == "override"
    assert model.records[0].data.params["override"] == "Incident 12"
    assert model.gate(2, override="Just in case").override is None


@pytest.mark.parametrize("kind", ["plain", "binary"])
def test_an_incumbent_that_cannot_be_compared_blocks_until_the_policy_says_so(kind):
    model = register(kind, "good")
    model.move_by_hand(1)
    (check,) = [check for check in model.gate(2).checks if check.decision != "pass"]
    assert (check.name, check.decision, model.holder) == ("incumbent", "fail", "1")
    assert model.gate(2, compare=False).promoted and model.holder == "2"


def test_wrapping_the_plain_holder_needs_no_comparison():
    model = register("plain")
    model.move_by_hand(1)
    wrapped = mc.recalibrate(f"models:/{model.name}@champion", draw("regression", 4000, 1), target="y").model
    decision = mc.gate(wrapped, ROWS)
    assert (decision.promoted, decision.incumbent) == (True, model.uri(1))
    assert "wraps the incumbent" in decision.notes[0]
    # A refresh has an incumbent with intervals, and must beat it.
    refreshed = mc.recalibrate(wrapped, draw("regression", 4000, 2, noise=2)).model
    assert [check.name for check in mc.gate(refreshed, ROWS).checks if check.decision != "pass"] == ["width"]


@pytest.mark.parametrize(
    ("version", "keywords", "message"),
    [
        (2, {}, "not a conformal model"),
        (2, {"override": "Hurry"}, "not a conformal model"),
        (9, {}, "No model is registered"),
        (1, {"alias": "latest"}, "An alias takes"),
        (1, {"alias": "v2"}, "An alias takes"),
        (1, {"alias": "a b"}, "An alias takes"),
        (1, {"data": ROWS.drop(columns="y")}, "'y'"),
        (1, {"target": "a"}, "inputs"),
        (1, {"segment": "regoin"}, "Did you mean 'region'"),
        (1, {"stream": "shadow"}, "Give one"),
        (1, {"data": None, "table": "rows"}, "need data"),
        (1, {"policy": {"max_width": 1}}, "YAML file"),
    ],
)
def test_bad_input_writes_nothing(version, keywords, message):
    model = register("good", "plain")
    with pytest.raises(mc.InputError, match=message):
        model.gate(version, **keywords)
    assert (model.holder, model.records) == (None, [])


@pytest.mark.parametrize(
    "step",
    [
        "log_text",
        "log_param",
        "set_terminated",
        "set_registered_model_alias",
    ],
)
def test_an_error_leaves_the_alias_and_the_rerun_finishes_the_job(step, monkeypatch):
    model = register("good", "equal")
    model.gate(1)
    break_once(monkeypatch, step)
    with pytest.raises(mc.JobError):
        model.gate(2)
    assert model.holder == "1"
    decision = model.gate(2)
    assert decision.promoted and model.holder == "2" and bypassed_aliases(model.name) == []
    assert [run.info.status for run in model.records] == ["FINISHED"] * 2
    assert model.version(2).tags["conformal.gate_run_id"] == decision.run_id


@pytest.mark.parametrize(
    ("step", "what"), [("update_model_version", "description"), ("set_model_version_tag", "tags")]
)
def test_a_decoration_that_fails_stops_no_move_and_the_rerun_writes_it(step, what, monkeypatch):
    model = register("good", "equal")
    model.gate(1)
    break_once(monkeypatch, step)
    decision = model.gate(2)
    assert decision.promoted and model.holder == "2"
    assert decision.notes[-1].startswith(f"Could not write the {what} of {model.name} v2")
    assert model.gate(2).notes == decision.notes[:-1]
    assert (
        model.version(2).tags["conformal.gate"] == "pass" and decision.run_id in model.version(2).description
    )
    break_once(monkeypatch, step)
    (note,) = mc.rollback(model.name).notes
    assert model.holder == "1" and f"Could not write the {what}" in note


def test_an_error_after_the_move_is_not_reported_as_a_failure(monkeypatch):
    model = register("good")
    break_once(monkeypatch, "log_param", when=lambda run_id, key, value: key.endswith("done"))
    assert model.gate(1).promoted and model.holder == "1" and bypassed_aliases(model.name) == []


def test_another_gate_must_beat_a_winner_that_has_not_arrived_and_does_not_move_it(monkeypatch):
    model = register("worse", "good", "worse", "equal")
    model.gate(1)
    break_once(monkeypatch, "set_registered_model_alias")
    with pytest.raises(mc.JobError):
        model.gate(2)
    assert "was to move to v2" in bypassed_aliases(model.name)[0]
    refused = model.gate(3)
    assert (refused.decision, refused.incumbent, model.holder) == ("fail", model.uri(2), "1")
    assert model.gate(4).promoted
    assert mc.rollback(model.name).model == model.uri(1)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_gate_that_was_overtaken_compares_again(by_hand, monkeypatch):
    model, real = register("good", "worse"), moves.firing_alerts

    def overtaken(ref):
        monkeypatch.setattr(moves, "firing_alerts", real)
        model.move_by_hand(1) if by_hand else model.gate(1)
        return real(ref)

    monkeypatch.setattr(moves, "firing_alerts", overtaken)
    decision = model.gate(2)
    assert (decision.decision, decision.incumbent, model.holder) == ("fail", model.uri(1), "1")
    assert len(model.records) == 2 - by_hand


def test_a_slow_winner_does_not_undo_a_later_one(monkeypatch):
    model, real = register("worse", "good"), MlflowClient.set_registered_model_alias

    def slow(*arguments):
        monkeypatch.setattr(MlflowClient, "set_registered_model_alias", real)
        assert model.gate(2).incumbent == model.uri(1)
        real(*arguments)

    monkeypatch.setattr(MlflowClient, "set_registered_model_alias", slow)
    model.gate(1)
    assert model.holder == "2"


def test_a_move_around_the_gate_is_flagged_until_it_is_gated():
    model = register("good", "worse", "equal")
    model.move_by_hand(1)
    assert bypassed_aliases(model.name) == []
    assert model.gate(1).passed
    model.move_by_hand(2)
    assert model.gate(2).decision == "fail"
    assert bypassed_aliases(model.name) == [
        f"{model.name}@champion was moved to v2 around the gate, which had left it on v1."
    ]
    MlflowClient().delete_registered_model_alias(model.name, "champion")
    assert "was removed" in bypassed_aliases(model.name)[0]
    model.move_by_hand(3)
    assert model.gate(3).passed and bypassed_aliases(model.name) == []


def test_aliases_and_reused_names_have_histories_of_their_own():
    model = register("good", "worse", name="o'brien [eu] é")
    model.gate(1)
    assert model.gate(2, alias="staging").promoted and model.holder == "1"
    MlflowClient().delete_registered_model(model.name)
    assert bypassed_aliases(model.name) == []
    again = register("worse", name=model.name)
    assert bypassed_aliases(model.name) == [] and not again.gate(1).repeated
    assert again.version(1).description.count("decision.md") == 1


def test_results_are_strict_json():
    written = json.dumps(register("good").gate(1, ROWS[:0]).to_dict(), allow_nan=False)
    assert [json.loads(written)["checks"][0][key] for key in ("name", "value")] == ["coverage", None]


def test_rollback_goes_back_one_holder_at_a_time():
    model = register("good", "equal", "good", "equal")
    for version in (1, 2, 3):
        model.gate(version)
    result = mc.rollback(model.name, reason="Bad *feature*")
    assert (result.model, result.replaced, result.reason, model.holder) == (
        model.uri(2),
        model.uri(3),
        "Bad *feature*",
        "2",
    )
    assert mlflow.artifacts.load_dict(f"runs:/{result.run_id}/decision.json")["decision"] == "rollback"
    assert [model.version(each).tags["conformal.gate"] for each in (2, 3)] == ["restored", "rolled_back"]
    model.gate(4)
    assert [mc.rollback(model.name).model for _ in range(2)] == [model.uri(2), model.uri(1)]
    with pytest.raises(mc.InputError, match="no earlier holder"):
        mc.rollback(model.name)
    assert model.holder == "1" and bypassed_aliases(model.name) == []


def test_rollback_undoes_a_move_by_hand_and_passes_over_deleted_versions():
    model = register("good", "equal", "good", "worse")
    for version in (1, 2, 3):
        model.gate(version)
    model.move_by_hand(4)
    MlflowClient().delete_model_version(model.name, "2")
    assert [mc.rollback(model.name).model for _ in range(2)] == [model.uri(3), model.uri(1)]


def test_a_retried_rollback_does_not_go_further(monkeypatch):
    model = register("good", "equal", "good")
    for version in (1, 2, 3):
        model.gate(version)
    break_once(monkeypatch, "set_registered_model_alias")
    with pytest.raises(mc.JobError):
        mc.rollback(model.name)
    assert model.holder == "3"
    assert mc.rollback(model.name).repeated and mc.rollback(model.name, to=2).repeated
    assert model.holder == "2" and len(model.records) == 4
    with pytest.raises(mc.InputError, match="to must be an earlier holder"):
        mc.rollback(model.name, to=3)
    with pytest.raises(mc.InputError, match="Did you mean"):
        mc.rollback(model.name + "x")
