import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mlflow_conformal import calibrate
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.conformal import FromModel, evaluate
from mlflow_conformal.model.predictions import score as score_rows
from mlflow_conformal.model.served import served_columns
from mlflow_conformal.sources import open_source
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.summary import summarise
from tests.support.echo_models import SETUPS, example, keywords

FOREIGN = {"alpha": 0.1, "n_calibration": 500}


def log_metrics(spec, log, y, mapping=None, **options):
    served = pickle.loads(pickle.dumps(served_columns(spec, list(log.columns), mapping or {}, **options)))
    return Report(
        summarise(score_rows(served.predict(log[list(served.inputs)]), y)), served.reference
    ).metrics


def served_rows(*setup, **options):
    base, X, y = example(setup[0], 700)
    model = calibrate(base, X[:400], y[:400], **keywords(*setup), **options)
    X, y = X[400:], y[400:].mask(np.arange(300) % 10 == 0)
    return model.spec, model.predict(X).assign(region=X["region"]), y, evaluate(model, X, y).metrics


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_a_log_gives_the_metrics_of_the_features_behind_it(setup):
    spec, log, y, expected = served_rows(*setup, rule=None if setup[0] == "multiclass" else "absolute_width")
    if setup[:2] == ("regression", "kernel"):
        del expected["calibration/ece"]  # Other levels would need the features.
    assert log_metrics(spec, log, y) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_taken_predictions_are_those_of_the_taken_rows(setup):
    base, X, y = example(setup[0], 500)
    model = calibrate(base, X[:400], y[:400], **keywords(*setup))
    log = model.predict(X).assign(region=X["region"])
    for source, rows in ((FromModel(model), X), (served_columns(model.spec, list(log), {}), log)):
        for part in (slice(410, 450), np.array([499, 3, 3]), (X["x"] > 0.5).to_numpy()):
            taken = score_rows(source.predict(rows).take(part), y.iloc[part])
            alone = score_rows(source.predict(rows.iloc[part]), y.iloc[part])
            np.testing.assert_equal(vars(taken.forecast), vars(alone.forecast))
            assert taken.levels == pytest.approx(alone.levels, abs=1e-5)


@pytest.mark.parametrize("method", ["split", "mondrian"])
@pytest.mark.parametrize(
    ("task", "score"), [("binary", "lac"), ("multiclass", "aps"), ("regression", "absolute")]
)
def test_sets_and_bounds_are_rebuilt_from_the_prediction_alone(task, method, score):
    spec, log, y, expected = served_rows(task, method, score)
    assert log_metrics(spec, log.filter(regex="prediction|probability|region"), y) == expected


def test_a_log_of_binary_sets_is_compared_with_set_sizes_at_calibration():
    spec, log, y, expected = served_rows("binary", "split", "lac")
    metrics = log_metrics(spec, log[["set"]], y)
    assert metrics["coverage/empirical"] == expected["coverage/empirical"]
    assert metrics["width/mean"] == pytest.approx(expected["sets/mean_size"])
    assert metrics["width/ratio"] == pytest.approx(1, abs=0.1)


SET_FORMS = {
    "json": json.dumps,
    "python": lambda cell: str(list(cell)),
    "numpy": lambda cell: str(np.array(cell)),
    "a set": lambda cell: str(set(cell)),
    "a frozen set": lambda cell: str(frozenset(cell)),
    "a set itself": set,
    "a tuple": lambda cell: str(tuple(cell)),
    "numpy's text": lambda cell: str(list(np.array(cell))),
    "an array's repr": lambda cell: repr(np.array(cell)),
    "a mask of numbers": lambda cell: str([int(each in cell) for each in ("low", "mid", "high")]),
    "a mask of numpy's": lambda cell: str(list(np.isin(["low", "mid", "high"], cell))),
    "array": np.array,
    "postgres": lambda cell: "{" + ",".join(cell) + "}",
    "bars": lambda cell: "|".join(cell).upper(),
    "mask": lambda cell: [each in cell for each in ("low", "mid", "high")],
}


@pytest.mark.parametrize("form", SET_FORMS)
def test_sets_are_read_as_people_write_them(form):
    spec, log, y, _ = served_rows("multiclass", "split", "lac")
    log["set"] = [[] if number % 9 == 0 else cell for number, cell in enumerate(log["set"])]
    expected = log_metrics(spec, log, y)
    written = log.assign(set=[SET_FORMS[form](cell) for cell in log["set"]]).rename(columns={"set": "Answer"})
    assert log_metrics(spec, written, y, {"set": "answer"}) == expected
    hashes = served_columns(spec, list(log), {}).row_hashes(log)
    assert len(set(hashes.tolist())) == len(log)
    assert (served_columns(spec, list(written), {"set": "Answer"}).row_hashes(written) == hashes).all()


@pytest.mark.parametrize("listing", [pa.list_, pa.large_list])
@pytest.mark.parametrize("kind", [pa.string_view(), pa.dictionary(pa.uint32(), pa.string_view())], ids=str)
def test_sets_are_read_as_polars_and_delta_store_them(listing, kind):
    members = pa.array(["a", "b", "a"], pa.string_view())
    if pa.types.is_dictionary(kind):
        members = pa.DictionaryArray.from_arrays(pa.array([0, 1, 0], pa.uint32()), members[:2])
    build = pa.ListArray if listing is pa.list_ else pa.LargeListArray
    log = open_source(pa.table({"set": build.from_arrays([0, 1, 1, 3], members)})).read({"set": "text"})
    metrics = log_metrics(None, log, ["a", "a", "b"], classes=["a", "b"], **FOREIGN)
    assert (metrics["coverage/empirical"], metrics["sets/mean_size"]) == (2 / 3, 1)


@pytest.mark.parametrize("masks", [["[1, 0]", "[0, 1]"], [[1, 0], [1, 1]], [[True, False], [False, True]]])
def test_masks_that_could_be_lists_of_the_classes_are_refused(masks):
    classes = [False, True] if masks[0][0] is True else [0, 1]
    with pytest.raises(InputError, match="may as well be masks"):
        log_metrics(None, pd.DataFrame({"set": masks}), [0, 1], classes=classes, **FOREIGN)
    lists = pd.DataFrame({"set": ["[1, 0]", "[0]"]})
    assert log_metrics(None, lists, [1, 1], classes=[0, 1], **FOREIGN)["coverage/empirical"] == 0.5


def test_probabilities_in_each_rows_own_order_are_read_by_their_classes():
    spec, log, y, expected = served_rows("multiclass", "split", "lac")
    shares = log.filter(like="probability_").to_numpy()
    order = np.argsort(-shares, axis=1)
    ranked = pd.DataFrame(
        {"p": list(np.take_along_axis(shares, order, 1)), "c": list(np.array(spec.classes)[order])}
    )
    assert log_metrics(spec, ranked, y, {"probabilities": "p", "top_classes": "c"}) == expected
    with pytest.raises(InputError, match="'p' must hold probabilities in the order"):
        log_metrics(spec, ranked.assign(prediction=log["prediction"].array), y, {"probabilities": "p"})


@pytest.mark.parametrize("wrong", [lambda p: np.maximum(p, 1 - p), lambda p: 1 - p])
def test_a_probability_that_the_prediction_contradicts_is_refused(wrong):
    spec, log, y, expected = served_rows("binary", "split", "lac")
    mapping, log = {"probability": "score", "prediction": "said"}, log.rename(columns={"prediction": "said"})
    with pytest.raises(InputError, match=r"'score' must hold probabilities of .* 'said' contradict"):
        log_metrics(spec, log[["said"]].assign(score=wrong(log["probability"])), y, mapping)
    cautious = np.where(log["probability"] > 0.8, *spec.classes[::-1])
    assert (
        log_metrics(spec, pd.DataFrame({"said": cautious, "score": log["probability"]}), y, mapping)
        == expected
    )


@pytest.mark.parametrize("unused", ["width", "set_size", "top_classes", "top_probabilities", "threshold"])
def test_no_mapping_is_passed_over(unused):
    spec, log, y, _ = served_rows("binary", "split", "lac")
    with pytest.raises(InputError, match=f"must be one that is read, got {unused}=region"):
        log_metrics(spec, log, y, {unused: "region"})


def test_another_librarys_intervals():
    log = pd.DataFrame({"lo": [6, 0, 0, 0], "hi": [4, 2, 2, 2]})
    metrics = log_metrics(None, log, [5, 1, None, 5], {"lower": "lo", "upper": "hi"}, **FOREIGN)
    assert (metrics["coverage/empirical"], metrics["width/mean"], metrics["rows/crossed"]) == (1 / 3, 1.5, 1)
    unbounded = log_metrics(None, pd.DataFrame({"lower": [-np.inf], "upper": [np.inf]}), [1], **FOREIGN)
    assert unbounded["rows/unbounded"] == 1 and "width/mean" not in unbounded


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_swapped_bounds_are_refused(task):
    spec, log, y, _ = served_rows(task, "split", "lac" if task == "binary" else "absolute")
    with pytest.raises(InputError, match=r"'upper' above 'lower' in .* rows and below it in none"):
        log_metrics(spec, log, y, {"lower": "upper", "upper": "lower"})


def test_another_librarys_sets():
    log = pd.DataFrame({"set_a": [1, 0], "set_b": [1, 0], "set_c": [0, 1], "set_size": [2, 1]})
    metrics = log_metrics(None, log, ["b", "a"], **FOREIGN)
    assert (metrics["coverage/empirical"], metrics["sets/mean_size"]) == (0.5, 1.5)
    log = pd.DataFrame({"probability": [0.9, 0.2], "set": ["[1]", "[]"]})
    metrics = log_metrics(None, log, [True, False], **FOREIGN)
    assert (metrics["coverage/empirical"], metrics["calibration/brier"]) == (0.5, pytest.approx(0.025))


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        ({"lower": [0], "upper": [1]}, {"alpha": None}, "need alpha"),
        ({"lower": [0], "upper": [1]}, {"n_calibration": 5}, "at least 9"),
        ({"lower": [0], "uper": [1]}, {}, "no column 'upper'. Did you mean 'uper'"),
        ({"prediction": [0]}, {}, "must have the columns lower and upper"),
        ({"lower": [np.nan], "upper": [1]}, {}, "finite number in every row"),
        ({"set": ["[1]"]}, {}, "need classes"),
        ({"set": ['["z"]']}, {"classes": ["a", "b"]}, "lists of the classes.* in row 0"),
        ({"set": [None]}, {"classes": ["a", "b"]}, "empty set as"),
        ({"set": ["[1]"], "probability": [90]}, {}, "between 0 and 1"),
        ({"lower": [0], "upper": [1]}, {"mapping": {"lowr": "lower"}}, "Did you mean 'lower'"),
    ],
)
def test_bad_logs_are_refused(log, options, message):
    with pytest.raises(InputError, match=message):
        log_metrics(None, pd.DataFrame(log), [1], **{**FOREIGN, **options})


def test_our_own_model_refuses_a_log_that_it_cannot_judge():
    spec, log, y, _ = served_rows("regression", "split", "normalized")
    with pytest.raises(InputError, match="must have the columns lower and upper, got"):
        log_metrics(spec, log[["prediction"]], y)
    with pytest.raises(InputError, match="alpha must be the model's own"):
        log_metrics(spec, log, y, alpha=0.2)


def test_both_probabilities_of_a_binary_log_may_be_mapped_and_must_sum_to_one():
    spec, log, y, _ = served_rows("binary", "split", "lac")
    mapping = {
        f"probability_{name}": column for name, column in zip(spec.vocabulary.names, "qp", strict=True)
    }
    theirs = log.assign(q=1 - log.probability).rename(columns={"probability": "p"})
    assert log_metrics(spec, theirs, y, mapping) == log_metrics(spec, log, y)
    with pytest.raises(InputError, match="sum to 1"):
        log_metrics(spec, theirs.assign(q=theirs.p), y, mapping)
