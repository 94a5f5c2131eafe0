"""Feature drift in a job's sampled windows, against the model's reference rows."""

from dataclasses import dataclass, field
from functools import partial

from mlflow_conformal import names
from mlflow_conformal.diagnosis import drift
from mlflow_conformal.diagnosis.drift import Drift
from mlflow_conformal.diagnosis.sample import Sample
from mlflow_conformal.errors import InputError
from mlflow_conformal.measure.chunks import Progress
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import PredictionSource
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.state import Update
from mlflow_conformal.store.connection import try_to_write

DRIFT_WINDOWS = 366


@dataclass(frozen=True)
class DriftCheck:
    """Measures each sample once, which takes seconds. With ``all_pages``, every window gets its page."""

    calibration: Calibration
    all_pages: bool
    progress: Progress
    _measured: dict[Sample, Drift] = field(default_factory=dict)

    @classmethod
    def of(cls, source: PredictionSource, title: str, progress: Progress, *, all_pages: bool) -> "DriftCheck":
        if source.calibration is None or source.calibration.sample is None:
            raise InputError(
                f"drift needs reference rows, and {title} keeps none. Calibrate it with reference_rows "
                "above 0, or leave out --drift."
            )
        if not source.has_features:
            raise InputError(
                "drift needs the model's features, which this log lacks. Add them, or leave out --drift."
            )
        return cls(source.calibration, all_pages, progress)

    def __call__(self, sample: Sample) -> Drift:
        if sample not in self._measured:
            self.progress(f"Measuring drift in window {len(self._measured) + 1:,}")
            rows = self.calibration.comparable(sample.rows)
            self._measured[sample] = drift.measure_drift(rows, self.calibration.sample)
        return self._measured[sample]

    def pages(self, measured: Measurements, update: Update) -> dict[str, str]:
        """Return Evidently's pages, which are large: where an alert starts, or on request for all."""
        wanted = {each.fired_step for each in update.new_alerts} | set(
            update.summaries if self.all_pages else ()
        )
        pages: dict[str, str] = {}

        def draw(name: str, sample: Sample) -> None:
            pages[name] = drift.drift_page(self.calibration.comparable(sample.rows), self.calibration.sample)

        for slot, sample in measured.samples.items():
            if (step := update.steps[slot]) in wanted:
                try_to_write("the pages of drift", partial(draw, names.drift_page(step), sample))
        return pages
