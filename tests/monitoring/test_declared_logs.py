"""A version and a series remember how their log is read, and a log that is being misread is refused."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import mlflow_conformal as mc
from mlflow_conformal import names
from tests.support.monitored import conformal, day, register, rows

pytestmark = pytest.mark.usefixtures("store")
CLASSES = ["a", "b", "c"]


def overconfident(seed, count=3000):
    """Return the logits of a classifier that is three times too sure, and its labels."""
    random = np.random.default_rng(seed)
    logits = random.normal(size=(count, 3))
    labels = np.array(CLASSES)[(logits + random.gumbel(size=logits.shape)).argmax(axis=1)]
    return 3 * logits, pd.DataFrame({"y": labels})


def cells(values):
    return [json.dumps(row) for row in values.tolist()]


def coverage(result):
    return result.windows[-1].metrics[names.COVERAGE]


def test_a_version_made_from_raw_outputs_reads_them_as_raw_in_any_form():
    (first, held), (later, table) = overconfident(0), overconfident(1)
    held["scores"], shares = cells(softmax(first, axis=1)), softmax(later, axis=1)
    made = {"name": "v", "target": "y", "classes": CLASSES, "recalibration": "temperature"}
    uri = mc.recalibrate(None, held, column={"probabilities": "scores"}, **made).model
    apart = table.assign(**{f"probability_{name}": shares[:, at] for at, name in enumerate(CLASSES)})
    forms = [
        (apart, {}),
        (table.assign(scores=cells(shares)), {}),
        (table.assign(probabilities=cells(shares)), {}),
        (table.assign(p=cells(shares)), {"column": {"probabilities": "p"}}),
    ]
    results = [mc.monitor(uri, data, stream=str(at), **flags) for at, (data, flags) in enumerate(forms)]
    assert len({coverage(each) for each in results}) == 1
    assert coverage(results[0]) == pytest.approx(0.9, abs=0.02)
    assert all("as raw outputs" in " ".join(each.notes) for each in results)
    packed = forms[1][0]
    assert mc.gate(uri, packed, dry_run=True).metrics[names.COVERAGE] == coverage(results[0])
    refreshed = [mc.recalibrate(uri, each).model for each in (packed, apart)]
    assert refreshed[0] == refreshed[1]


@pytest.mark.parametrize("packed", [True, False])
def test_logits_in_a_table_give_the_sets_of_their_probabilities(packed):
    logits, table = overconfident(0)
    shares = table.assign(probabilities=cells(softmax(logits, axis=1)))
    table = table.assign(
        **{"z": cells(logits)} if packed else {f"logit_{x}": logits[:, "abc".index(x)] for x in CLASSES}
    )
    made = {"name": "v", "target": "y", "classes": CLASSES, "column": {"logits": "z"} if packed else {}}
    uri = mc.recalibrate(None, table, outputs="logits", **made).model
    expected = mc.calibrate(None, shares[["probabilities"]], shares["y"], classes=CLASSES)
    assert mc.load_model(uri).spec.threshold() == pytest.approx(expected.spec.threshold())
    assert coverage(mc.monitor(uri, table)) == pytest.approx(0.9, abs=0.002)
    if packed:
        with pytest.raises(mc.InputError, match="--outputs logits"):
            mc.recalibrate(None, table, **made)


def test_bounds_that_a_version_widens_are_judged_as_widened_and_both_figures_are_given():
    held, later = (
        each.assign(lower=each.x - each.z - 1, upper=each.x - each.z + 1)
        for each in (rows(9), rows(9, first=9))
    )
    uri = mc.recalibrate(None, held, name="v", target="y").model
    as_logged, result = later["y"].between(later["lower"], later["upper"]).mean(), mc.monitor(uri, later)
    assert coverage(result) == pytest.approx(0.9, abs=0.02)
    said = result.verdict.sentence
    assert f"cover {coverage(result):.1%}" in said and f"As logged, they cover {as_logged:.1%}" in said
    assert coverage(mc.monitor(uri, later, predictions=True, stream="logged")) == pytest.approx(as_logged)


def test_a_series_goes_on_reading_its_log_as_its_first_job_did():
    uri, data = register(), rows(3)
    said = conformal().predict(data)
    log = data.assign(lo=said["lower"] + 1, hi=said["upper"] - 1)
    days = [log[log["ts"].between(day(n), day(n + 1), "left")] for n in range(3)]
    mc.monitor(uri, days[0], time="ts", column={"lower": "lo", "upper": "hi"})
    result = mc.monitor(uri, days[1], time="ts")
    assert coverage(result) == days[1]["y"].between(days[1]["lo"], days[1]["hi"]).mean()
    assert any("as served answers, from 'lo' and 'hi'" in note for note in result.notes)
    with pytest.raises(mc.InputError, match="no column 'lo'"):
        mc.monitor(uri, days[2].drop(columns="lo"), time="ts")
    mc.monitor(uri, days[0], time="ts", stream="features")
    with pytest.raises(mc.InputError, match=r"reads the model's features.*--restate"):
        mc.monitor(uri, data[["ts", "y"]].join(said), time="ts", stream="features")


def test_a_log_of_two_versions_needs_their_column_named():
    uri, data = register(), rows(2)
    log = conformal().predict(data).join(data[["ts", "y"]]).assign(model_version=np.repeat(["v1", "v2"], 200))
    for job in (mc.monitor, mc.recalibrate):
        with pytest.raises(mc.InputError, match="'model_version' names 1 and 2"):
            job(uri, log, time="ts")
    assert len(mc.monitor(uri, log, time="ts", version_column="model_version").windows) == 1


def test_a_log_may_name_its_columns_by_tuples_and_its_prediction_as_the_truth():
    uri, data = register(), rows(10)
    expected = mc.evaluate(conformal(), data, data["y"]).metrics[names.COVERAGE]
    said = conformal().predict(data)
    levels = pd.DataFrame({("q", "lo"): said["lower"], ("q", "hi"): said["upper"], ("y", "true"): data["y"]})
    column = {"lower": ("q", "lo"), "upper": ("q", "hi")}
    assert coverage(mc.monitor(uri, levels, column=column, target=str(("y", "true")))) == expected
    log = data[["id"]].assign(y=said["prediction"])
    apart = {"labels": data[["id", "y"]], "id": "id", "column": {"prediction": "y"}}
    assert mc.gate(uri, log, served_by=uri, dry_run=True, **apart).metrics[names.COVERAGE] == expected
    assert mc.load_model(mc.recalibrate(uri, log, **apart).model).target == "y"


def test_bounds_under_other_names_are_not_passed_over_for_those_of_the_version():
    uri, data = register(), rows(3)
    log = conformal().predict(data, alpha=0.5).join(data["y"])
    log = log.rename(columns={"lower": "Lower_Bound", "upper": "Upper_Bound"})
    with pytest.raises(mc.InputError, match="--column lower=Lower_Bound --column upper=Upper_Bound"):
        mc.monitor(uri, log)
    mapped = mc.monitor(uri, log, column={"lower": "Lower_Bound", "upper": "Upper_Bound"})
    worked_out = mc.monitor(uri, log, column={"prediction": "prediction"}, stream="own")
    assert (coverage(mapped), coverage(worked_out)) == pytest.approx((0.5, 0.9), abs=0.07)


def test_the_other_classes_probability_is_not_read_as_the_positive_ones():
    data = rows(1, task="binary")
    log = data[["y"]].assign(probability_False=1 - conformal("binary").predict(data)["probability"])
    with pytest.raises(mc.InputError, match="must be that of 'True', got the column 'probability_False'"):
        mc.monitor(register(conformal("binary")), log, column={"probability": "probability_False"})
