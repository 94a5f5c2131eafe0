import numpy as np
import pandas as pd
import pytest
from pydantic import TypeAdapter

from mlflow_conformal.diagnosis.sample import Slice, worst_slice

pytestmark = pytest.mark.filterwarnings("error")


def draw(seed, weak=lambda X: False, *, fall=0.4, rows=3000, columns=4):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
    X["region"] = pd.Categorical(rng.choice(["<b>x</b>", *"ABCDEFGHI"], rows))
    X["floor"] = rng.integers(5, size=rows).astype(float)
    X["stamp"] = 1e9 + rng.random(rows)
    X["gappy"] = np.where(rng.random(rows) < 0.15, np.nan, rng.random(rows))
    return X, rng.random(rows) > 0.1 + fall * np.asarray(weak(X))


@pytest.mark.parametrize(
    ("weak", "conditions"),
    [
        (lambda X: X.region == "<b>x</b>", {"region = <b>x</b>"}),
        (lambda X: X.floor == 2, {"floor = 2"}),
        (lambda X: X.floor >= 3, {"floor > 2"}),
        (lambda X: X.gappy.isna(), {"gappy is missing"}),
        (lambda X: (X.floor <= 1) & X.gappy.isna(), {"floor <= 1", "gappy is missing"}),
    ],
)
def test_a_weak_slice_is_named_and_confirmed(weak, conditions):
    found = worst_slice(*draw(0, weak))
    assert set(found.description.split(" and ")) == conditions
    assert found.confirmed
    assert (found.tally.coverage, found.rest.coverage) == pytest.approx((0.5, 0.9), abs=0.12)
    assert found.tally.rows + found.rest.rows == 1500


@pytest.mark.parametrize(
    "weak", [lambda X: (X.x1 > 0.5) & (X.x2 < 0), lambda X: X.x0.abs() < 0.25, lambda X: X.stamp > 1e9 + 0.8]
)
def test_the_description_selects_the_rows_that_were_counted(weak):
    X, covered = draw(0, weak)
    found = worst_slice(X, covered)
    described = X.eval(found.description)
    assert np.mean(described == weak(X)) > 0.9
    assert described.iloc[np.random.default_rng(0).permutation(3000)[1500:]].sum() == found.tally.rows


def test_a_fall_of_fifteen_points_in_a_tenth_of_the_rows_is_found():
    draws = (draw(seed, lambda X: X.region == "C", fall=0.15, rows=4000, columns=26) for seed in range(40))
    found = [worst_slice(*each) for each in draws]
    assert np.mean([each.confirmed and "region = C" in each.description for each in found]) >= 0.9


def test_healthy_rows_seldom_confirm_a_slice_and_its_coverage_is_unbiased():
    found = [each for seed in range(200) if (each := worst_slice(*draw(seed, rows=600)))]
    assert sum(each.confirmed for each in found) <= 4
    covered, rows = np.sum([(each.tally.covered, each.tally.rows) for each in found], axis=0)
    assert covered / rows == pytest.approx(0.9, abs=0.01)


def test_the_same_rows_give_the_same_slice_which_survives_storage():
    X, covered = draw(0, lambda X: X.x0 > 1)
    stored = TypeAdapter(Slice)
    assert stored.validate_json(stored.dump_json(worst_slice(X, covered))) == worst_slice(
        X.set_axis([7] * len(X)), covered
    )


def test_there_is_no_slice_without_rows_columns_or_contrast():
    X, covered = draw(0)
    assert worst_slice(X[:0], covered[:0]) is None
    assert worst_slice(X[:99], covered[:99]) is None
    assert worst_slice(X[[]], covered) is None
    assert worst_slice(X[[]].assign(flat=1.0, blank=np.nan), covered) is None
    assert worst_slice(X, covered | True) is None
    assert worst_slice(X, covered & False) is None
