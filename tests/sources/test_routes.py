"""A row gets the same prediction by every route: `predict`, a served request, and the commands."""

import json

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc import scoring_server

import mlflow_conformal as mc
from mlflow_conformal.training.calibration_rows import predict_rows
from tests.support.echo_models import Checksum
from tests.support.reading import save

NEW_YORK = "America/New_York"
ROWS = 60


def typed_rows(seed, zone):
    random = np.random.default_rng(seed)
    minutes = pd.to_timedelta(random.integers(0, 365 * 24 * 60, ROWS), "min")
    times = pd.Series(pd.Timestamp("2025-01-01") + minutes).dt.as_unit("ns")
    rows = pd.DataFrame(
        {
            "unit_price": random.integers(-9_999, 9_999, ROWS) + random.choice([0.25, 0.5], ROWS),
            "count": random.integers(0, 9_999, ROWS).astype(float),
            "member": pd.array(random.random(ROWS) < 0.5, "boolean"),
            "plan": pd.Categorical(random.choice(["basic", "Zürich", "01"], ROWS)),
            "ordered": times.dt.tz_localize(zone, ambiguous=False, nonexistent="shift_forward"),
        }
    )
    return rows.mask(random.random(rows.shape) < 0.1)


def as_people_write(rows, seed):
    """Spell each cell in one of its ways, as text."""
    random = np.random.default_rng(seed)
    ways = {
        "unit_price": [
            lambda x: f"{x}".replace(".", ","),
            lambda x: f"{x:_} €".replace(".", ",").replace("_", " "),
        ],
        "count": ["{:.0f}".format, "{:_.0f}".format, "{:e}".format],
        "member": [str, lambda x: "yes" if x else " N", lambda x: f"{x:.2f}"],
        "plan": [str, str.upper],
        "ordered": [
            lambda x: f"{x:%Y-%m-%d %H:%M}",
            lambda x: f"{x:%d %B %Y %H:%M}",
            lambda x: (x.tz_convert("Asia/Tokyo") if x.tz else x).isoformat(),
        ],
    }
    cells = {
        name: [random.choice([None, "n/a"]) if pd.isna(x) else random.choice(each)(x) for x in rows[name]]
        for name, each in ways.items()
    }
    return pd.DataFrame(cells, dtype=object).rename(columns={"unit_price": "Unit price"})


def calibrated(zone):
    rows = typed_rows(0, zone)
    return mc.calibrate(Checksum(), rows, pd.Series(Checksum().predict(rows) + np.arange(ROWS), name="y"))


def served(pyfunc, records):
    request = json.dumps({"dataframe_records": records})
    answer = scoring_server.invocations(
        request, "application/json", pyfunc, pyfunc.metadata.get_input_schema()
    )
    return [row["prediction"] for row in json.loads(answer.response)["predictions"]]


@pytest.mark.parametrize(("seed", "zone", "flag"), [(1, NEW_YORK, None), (2, None, "Europe/Paris")])
def test_every_route_gives_the_base_models_own_answer(seed, zone, flag, store, tmp_path):
    model, typed = calibrated(zone), typed_rows(seed, zone)
    expected, written = Checksum().predict(typed).tolist(), as_people_write(typed, seed)
    assert model.predict(written)["prediction"].tolist() == expected

    with mlflow.start_run():
        mc.log_model(model, name="model", registered_model_name="m", allow_pickle=True)
    pyfunc = mlflow.pyfunc.load_model("models:/m/1")
    records = written.rename(columns={"Unit price": "unit_price"}).to_dict("records")
    assert served(pyfunc, records) == expected
    assert [served(pyfunc, [record])[0] for record in records] == expected

    # The intervals are so narrow that they hold a label only where the prediction is the expected one.
    written["y"] = typed["y"] = expected
    written.to_csv(csv := tmp_path / "rows.csv", index=False)
    typed["ordered"] = typed["ordered"].dt.tz_localize(None)
    typed.to_parquet(parquet := tmp_path / "rows.parquet")
    for number, data in enumerate([written, csv, parquet]):
        [window] = mc.monitor("models:/m/1", data, stream=f"s{number}", timezone=flag).windows
        assert (window.metrics["rows/labelled"], window.metrics["coverage/empirical"]) == (ROWS, 1)


@pytest.mark.parametrize(
    ("zone", "written", "hour"),
    [
        (NEW_YORK, "2025-06-01 10:00", 10),
        (NEW_YORK, "2025-06-01T10:00Z", 6),
        (NEW_YORK, "2025-11-02 01:30", 1),
        (NEW_YORK, "2025-06-01T1030", 10),
        (NEW_YORK, 1748786400, 10),
        (None, "2025-06-01 10:00", 10),
        (None, "2025-06-01T10:00+02:00", 8),
    ],
)
def test_a_time_without_a_zone_is_in_the_models(zone, written, hour):
    model = calibrated(zone)
    restored, _ = model.spec.schema.restore(typed_rows(1, zone)[:1].assign(ordered=written))
    assert restored["ordered"].dt.hour.tolist() == [hour]


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("count", ["7", "1,234"], "'1,234' in row 1. It may have a decimal mark or a thousands separator"),
        ("count", ["2,5", "1.234"], "'1.234' in row 1. It may have a decimal mark"),
        ("ordered", ["13/04/2025", "03/04/2025"], "'03/04/2025' in row 1. It does not show which is the day"),
    ],
)
def test_a_neighbour_settles_nothing_in_a_request(column, values, message):
    with pytest.raises(mc.InputError, match=message):
        calibrated(None).predict(typed_rows(1, None)[:2].assign(**{column: values}))


def test_a_job_passes_on_the_readers_notes_and_joins_text_that_looks_the_same(store, tmp_path):
    apart = "Zu\u0308rich"
    rows = typed_rows(0, None)[["count", "plan"]]
    rows["plan"] = rows["plan"].cat.rename_categories({"Zürich": apart})
    rows["y"] = Checksum().predict(rows) + np.arange(ROWS)
    model = mc.calibrate(Checksum(), rows[["count", "plan"]], rows["y"], segment="plan")
    mc.log_model(model, name="model", registered_model_name="m", allow_pickle=True)
    save(tmp_path / "logs" / "a.csv", rows.to_csv())
    save(tmp_path / "logs" / "b.csv", rows.to_csv().replace(apart, "Zürich").encode("cp1252"))
    save(tmp_path / "logs" / "c.xls", "not read")
    result = mc.monitor("models:/m/1", tmp_path / "logs", segment="plan")
    assert "c.xls" in result.notes[-2] and "b.csv is not Unicode" in result.notes[-1]
    [window] = result.windows
    assert sum(name.startswith("segment plan/") for name in window.metrics) == 3
    notes = []
    assert sum(map(len, predict_rows("models:/m/1", tmp_path / "logs", {}, notes.append))) == 2 * ROWS
    assert tuple(notes) == result.notes[-2:]


@pytest.mark.parametrize("keyword", ["time", "segment", "target"])
def test_an_empty_name_is_no_column(keyword):
    with pytest.raises(mc.InputError, match=f"{keyword} must name a column, got ''.*'Unnamed: 0'"):
        mc.monitor("models:/m/1", "rows.csv", **{keyword: ""})
