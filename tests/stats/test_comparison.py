import numpy as np
import pytest
from scipy.stats import ttest_ind

from mlflow_conformal.stats.metrics.margins import compare_rows, compare_summaries
from mlflow_conformal.stats.metrics.summary import summarise
from tests.support.candidates import ONE, conformal, draw
from tests.support.echo_models import outcomes_of


@pytest.fixture(params=["binary", "multiclass"])
def outcomes(request):
    rows = draw(request.param, 1000, 0)
    labels = rows.y.where(rows.index >= 100)
    return [
        outcomes_of(conformal(request.param, 1, **each), rows, labels) for each in ({"features": ONE}, {})
    ]


def excess(comparison, name):
    return comparison.days.mean(name, comparison[name].difference, None)


def test_pairing_gives_the_summaries_means_with_a_closer_interval(outcomes):
    paired, apart = compare_rows(*outcomes), compare_summaries(*map(summarise, outcomes))
    for name, rows in {"width": 1000, "coverage": 900, "brier": 900}.items():
        close, wide = excess(paired, name), excess(apart, name)
        assert close.rows == wide.rows == rows
        assert close.value == pytest.approx(wide.value)
        assert paired[name].incumbent.mean == pytest.approx(apart[name].incumbent.mean)
        assert wide.low < close.low and close.high < wide.high


def test_separate_rows_get_welchs_interval(outcomes):
    apart = excess(compare_summaries(*map(summarise, outcomes)), "width")
    welch = ttest_ind(*(each.forecast.width for each in outcomes), equal_var=False).confidence_interval()
    assert (apart.low, apart.high) == pytest.approx(welch, abs=1e-4)


def test_chunks_add_up_to_the_whole(outcomes):
    days = np.arange(1000.0) % 9
    parts = [compare_rows(*(each.take(rows) for each in outcomes), days[rows]) for rows in np.s_[:100, 100:]]
    added, whole = parts[0] + parts[1], compare_rows(*outcomes, days)
    assert set(added.figures) == set(whole.figures) == {"coverage", "width", "set_size", "brier"}
    for name in whole.figures:
        assert vars(excess(added, name)) == pytest.approx(vars(excess(whole, name)))
