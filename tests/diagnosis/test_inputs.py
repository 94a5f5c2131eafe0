import numpy as np
import pandas as pd
import pytest
from pydantic import TypeAdapter

from mlflow_conformal.diagnosis.inputs import BrokenInput, broken_inputs
from tests.support.comparable import NOT_INPUTS, real_inputs

pytestmark = pytest.mark.filterwarnings("error")


def draw(seed, rows=1000):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "change": rng.normal(size=rows),
            "price": rng.lognormal(3, 1, rows),
            "spend": rng.exponential(30, rows) * (rng.random(rows) < 0.3),
            "celsius": rng.normal(10, 4, rows),
            "children": rng.integers(1, 6, rows).astype(float),
            "rare": (rng.random(rows) < 0.02).astype(float),
            "region": pd.Categorical(rng.choice(["EU", "US", "ASIA"], rows)),
            "customer": pd.Categorical(rng.integers(10**6, size=rows).astype(str)),
            "weekday": rng.integers(1, 8, rows).astype(float),
            "dayOfYear": rng.integers(1, 91, rows).astype(float),
            "mes": pd.Categorical(rng.choice(["Jan", "Feb", "Mar"], rows)),
            "opened": 1.7e9 // 86400 * 86400 + 86400 * rng.integers(90, size=rows),
        }
    )


def faults(sample, reference=None):
    found = broken_inputs(sample, draw(0) if reference is None else reference)
    return {each.column: each.fault for each in found}


@pytest.mark.parametrize(
    ("column", "value", "fault", "words"),
    [
        ("price", np.nan, "missing", "price is missing in 100% of rows, against 0% at calibration."),
        ("price", lambda X: X.price.where(X.index < 300), "missing", "70%"),
        ("price", np.inf, "missing", "100%"),
        ("region", np.nan, "missing", "100%"),
        ("weekday", np.nan, "missing", "100%"),
        ("price", 33.1, "constant", "price is 33.1 in 100% of rows, against 0% at calibration."),
        ("change", 0.0, "constant", "is 0 in"),
        ("spend", 0.0, "constant", "is 0 in"),
        ("children", -1.0, "constant", "is -1 in"),
        ("region", "EU", "constant", "is EU in"),
        ("price", lambda X: X.price * 100, "rescaled", "times its size"),
        ("spend", lambda X: X.spend / 60, "rescaled", "about 1/"),
        ("change", lambda X: X.change * 10, "rescaled", "about 10 times"),
        ("children", lambda X: X.children * 12, "rescaled", "about 12 times"),
        ("celsius", lambda X: X.celsius * 1.8 + 32, "rescaled", "times its size|Fahrenheit in place"),
        ("celsius", lambda X: X.celsius + 273.15, "rescaled", "kelvin in place of Celsius"),
        ("region", lambda X: X.region.str.lower(), "unseen", "in 100% of rows, such as '"),
        ("region", lambda X: X.region.cat.rename_categories({"EU": "Europe"}), "unseen", "'Europe'"),
    ],
)
def test_a_broken_column_is_named_with_its_fault(column, value, fault, words):
    (found,) = broken_inputs(draw(1).assign(**{column: value}), draw(0))
    assert (found.column, found.fault) == (column, fault)
    assert any(each in found.evidence for each in words.split("|"))
    stored = TypeAdapter(BrokenInput)
    assert stored.validate_json(stored.dump_json(found)) == found


@pytest.mark.parametrize("rows", [slice(500, None), slice(940, None), slice(200, 350)], ids=str)
@pytest.mark.parametrize(
    ("column", "value", "fault"),
    [
        ("price", np.nan, "missing"),
        ("price", 33.1, "constant"),
        ("children", -1.0, "constant"),
        ("price", lambda X: X.price * 100, "rescaled"),
        ("price", lambda X: X.price / 100, "rescaled"),
        ("change", lambda X: X.change * 100, "rescaled"),
        ("change", lambda X: X.change / 100, "rescaled"),
        ("celsius", lambda X: X.celsius + 273.15, "rescaled"),
        ("region", lambda X: X.region.str.lower(), "unseen"),
    ],
)
def test_a_fault_is_found_in_a_stretch_of_the_rows(rows, column, value, fault):
    sound = draw(1).astype({"region": object})
    sample = sound.copy()
    sample.iloc[rows] = sound.assign(**{column: value}).iloc[rows]
    assert faults(sample) == {column: fault}


def test_other_units_are_found_in_scattered_rows():
    sample = draw(1).assign(celsius=lambda X: X.celsius.where(X.index % 10 > 0, X.celsius * 100))
    (found,) = broken_inputs(sample, draw(0))
    assert found.evidence.startswith("In 10% of the rows that were checked, celsius is about ")


def test_an_absent_column_is_missing():
    assert faults(draw(1).drop(columns=["price", "region"])) == {"price": "missing", "region": "missing"}


def test_columns_flattened_together_are_all_found():
    flattened = {"change": 0.0, "spend": 0.0, "celsius": 0.0, "region": "EU"}
    assert faults(draw(1).assign(**flattened)) == dict.fromkeys(flattened, "constant")


@pytest.mark.parametrize(
    "change",
    [
        {"weekday": 0.0, "dayOfYear": 200.0, "mes": "July", "opened": 1.8e9 // 86400 * 86400},
        {"rare": 0.0},
        {"rare": 1.0},
        {"celsius": lambda X: X.celsius + 22},
        {"price": lambda X: X.price * 1.5},
        {"price": lambda X: X.price.where(X.index % 10 > 0)},
        {"region": lambda X: X.region.astype(str).where(X.index % 10 > 0, "AFRICA")},
    ],
    ids=["one day", "flag off", "flag on", "summer", "inflation", "some blanks", "a new market"],
)
def test_ordinary_drift_is_not_a_fault(change):
    assert faults(draw(1).assign(**change)) == {}


@pytest.mark.parametrize("rows", [0, 1, 20, 60, 500])
def test_undrifted_samples_have_no_faults(rows):
    reference = draw(0)
    assert not any(faults(draw(seed, rows), reference) for seed in range(1, 21))


def test_an_empty_reference_or_an_always_empty_column_shows_nothing():
    assert faults(draw(1), draw(0, rows=0)) == {}
    assert faults(draw(1).assign(price=np.nan), draw(0).assign(price=np.nan)) == {}


@pytest.mark.parametrize("name", NOT_INPUTS)
@pytest.mark.parametrize("named", [True, False])
@pytest.mark.slow
def test_seasons_nights_and_months_of_real_data_are_not_faults(name, named):
    frame = real_inputs(name)
    frame = frame if named else frame.set_axis(range(frame.shape[1]), axis=1)
    first = len(frame) * 3 // 10
    reference = frame[:first].sample(1000, random_state=0)
    starts = range(first, len(frame) - 2000, 700)
    windows = [frame[start : start + rows] for start in starts for rows in (24, 168, 2000)]
    assert [found for window in windows for found in broken_inputs(window, reference)] == []


def test_faults_are_found_in_a_real_summer_against_a_winter():
    frame = real_inputs("hour.csv")
    summer = frame[4300:5000].assign(hum=lambda X: X.hum * 100, temp=0.0, windspeed=np.nan)
    assert faults(summer, frame[:2000]) == {"temp": "constant", "hum": "rescaled", "windspeed": "missing"}
