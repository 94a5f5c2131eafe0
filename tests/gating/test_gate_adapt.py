"""The gate beside an incumbent whose threshold is corrected."""

from datetime import UTC, datetime, timedelta

import pytest
from mlflow import MlflowClient

from mlflow_conformal import names
from mlflow_conformal.gating.trial import TrialMeter
from mlflow_conformal.model.thresholds import Threshold
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.version_tags import publish_thresholds
from tests.support.candidates import conformal
from tests.support.registries import ROWS, gate_database, register, registry  # noqa: F401

JUNE = datetime(2025, 6, 1, tzinfo=UTC)


@pytest.mark.usefixtures("registry")
def test_a_candidate_must_beat_the_incumbent_as_it_is_served():
    model = register("short", "worse")
    model.move_by_hand(1)
    frozen = model.gate(2, dry_run=True)
    assert frozen.decision == "fail" and "as it is served" not in frozen.to_markdown()

    tomorrow = Threshold(datetime.now(UTC) + timedelta(days=1), (50.0,))
    publish_thresholds(resolve(model.uri(1)), (Threshold(JUNE, (1.7,)), tomorrow), 1)
    served = model.gate(2)
    (width,) = (check for check in served.checks if check.name == "width")
    assert (served.decision, width.decision, model.holder) == ("fail", "fail", "1")
    assert "the incumbent's 3.4," in width.message
    assert "as it is served, with the corrected threshold in force since 2025-06-01" in served.to_markdown()

    for key in names.TAGS_THRESHOLD:
        MlflowClient().set_model_version_tag(model.name, "1", key, "damaged")
    assert model.gate(2).decision == "fail"


def test_the_incumbent_is_measured_with_its_correction():
    candidate, incumbent = conformal("regression", 1), conformal("regression", 4, noise=0.7)
    meter = TrialMeter(candidate, "y", (), incumbent, served=(incumbent.spec.threshold() + 0.5,))
    width = meter(ROWS).comparison["width"].incumbent.mean
    assert width == pytest.approx(2 * (incumbent.spec.threshold() + 0.5))
