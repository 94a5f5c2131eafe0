import numpy as np
import pytest

from mlflow_conformal.training import train
from tests.support.monitored import rows


@pytest.mark.parametrize("classes", [0, 3])
def test_the_order_of_the_columns_does_not_change_the_fit(classes):
    table = rows(2).astype({"region": "category"})
    y = (table.y + 3 * (table.region == "EU")).to_numpy()
    outputs = []
    for order in (["region", "x", "z"], ["z", "region", "x"]):
        if classes:
            codes = np.digitize(y, [0, 2])
            model = train.fit_classifier(table[order], codes, "abc", balanced=False, seed=0)
            outputs.append(model.predict_proba(table))
            assert np.mean(outputs[-1].argmax(axis=1) == codes) > 0.8
        else:
            model = train.fit_regressor(table[order], y, seed=0)
            outputs.append(model.predict(table))
            assert np.std(outputs[-1] - y) < 1
        assert model.feature_names_in_.tolist() == order
    np.testing.assert_array_equal(*outputs)
