"""Nothing personal is stored in a model, or shown in a diagnosis."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from mlflow_conformal import calibrate
from mlflow_conformal.diagnosis.inputs import broken_inputs
from mlflow_conformal.diagnosis.sample import worst_slice
from mlflow_conformal.model.baseline import WITHHELD, is_personal
from mlflow_conformal.model.storage import load_spec, save_spec


def customers(seed, people=40, rows=3000):
    rng = np.random.default_rng(seed)
    who, x = rng.integers(people, size=rows), rng.normal(size=rows)
    town = np.where(rng.random(rows) < 0.01, [f"Hamlet{n}" for n in range(rows)], "Bigtown")
    return pd.DataFrame(
        {
            "x": x,
            "plan": rng.choice(["free", "paid"], rows),
            "contact": [f"person{n}@example.com" for n in who],
            "town": town,
            "street": [f"Street{n}" for n in rng.integers(300, size=rows)],
            "customer_id": 7_000_000 + who,
            "y": x + rng.normal(size=rows),
        }
    )


def model_of(rows, **keywords):
    X = rows.drop(columns="y")
    inputs = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["plan"]), ("passthrough", ["x"])
    )
    return calibrate(make_pipeline(inputs, Ridge()).fit(X, rows.y), X, rows.y, **keywords)


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize("people", [40, 100_000])
@pytest.mark.parametrize("keywords", [{}, {"reference_rows": 0}, {"score": "normalized"}])
def test_identifiers_and_rare_values_are_not_stored(keywords, people, dtype, tmp_path):
    rows = customers(0, people).astype({"contact": dtype, "town": dtype, "plan": dtype})
    model = model_of(rows, **keywords)
    save_spec(model.spec, tmp_path)
    stored, spec = (tmp_path / "spec.json").read_text(), load_spec(tmp_path)
    assert not any(each in stored for each in ("example.com", "Hamlet", '"70000'))
    assert ("Bigtown" in stored) == ("reference_rows" not in keywords)
    if spec.sample is not None:
        assert "customer_id" not in spec.sample and set(spec.sample.contact) == {WITHHELD}
        assert set(spec.sample.plan) == {"free", "paid"} and set(spec.reference.summary.by_segment["plan"])
    fresh = customers(1, people)
    assert np.allclose(model.predict(fresh).prediction, model.base.predict(fresh))


def test_a_model_that_reads_the_codes_of_a_category_keeps_its_levels():
    class ByCode:
        def predict(self, X):
            return X.x + X.contact.cat.codes

    rows = customers(0).astype({"contact": "category"})
    model = calibrate(ByCode(), rows[["x", "contact"]], rows.y, reference_rows=0)
    assert np.allclose(
        model.predict(rows[:5].astype({"contact": str})).prediction, ByCode().predict(rows[:5])
    )


@pytest.mark.parametrize("rows", [150, 4000])
def test_withheld_values_raise_no_false_fault_and_hide_no_real_one(rows):
    spec, fresh = model_of(customers(0)).spec, customers(1, rows=rows)

    def faults(**changes):
        return [
            each.evidence for each in broken_inputs(spec.comparable(fresh.assign(**changes)), spec.sample)
        ]

    assert faults() == []
    assert faults(contact=None) == ["contact is missing in 100% of rows, against 0% at calibration."]
    assert faults(town="Newtown") == [
        "town has a category unseen at calibration in 100% of rows, such as 'Newtown'."
    ]
    for shifted in (fresh.contact, [f"Name{n}" for n in range(rows)]):
        for column in ("town", "plan"):
            assert faults(**{column: shifted}) == [
                f"{column} has a category unseen at calibration in 100% of rows."
            ]


def test_a_slice_names_no_person():
    rows = customers(0, people=10)
    for column in ("contact", "customer_id"):
        found = worst_slice(rows[[column]], (rows.customer_id != 7_000_003).to_numpy())
        assert found.description == f"{column} = {WITHHELD}"


@pytest.mark.parametrize(
    ("text", "personal"),
    [
        ("+44 20 7946 0958", True),
        ("123e4567-e89b-12d3-a456-426614174000", True),
        ("192.168.0.14", True),
        ("Please call me back about my late order", True),
        ("Returning_Visitor", False),
        ("2025-03-01", False),
        ("Home, Garden & Tools", False),
    ],
)
def test_what_reads_as_personal(text, personal):
    assert is_personal("note", text) == personal
