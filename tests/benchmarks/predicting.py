"""Sets and intervals, in one process. Each side calls the same fitted model on the same DataFrame."""

import tracemalloc

import numpy as np
from crepes import WrapClassifier, WrapRegressor
from crepes.extras import DifficultyEstimator

from tests.benchmarks.measuring import Row, faster, median_times
from tests.benchmarks.workload import base_model, calibration_rows, conformal, draw

_ALPHA = 0.1


def _per_row_loop(bandwidth):
    """The kernel's formula, with all that does not depend on the new row done beforehand."""
    base, (X, y) = base_model("regression"), calibration_rows("regression")
    scores = np.abs(y - base.predict(X))
    order, centre, scale = np.argsort(scores), X.to_numpy().mean(axis=0), X.to_numpy().std(axis=0)
    scores, points = scores[order], np.ascontiguousarray((X.to_numpy()[order] - centre) / scale)

    def intervals(new):
        margins = np.empty(len(new))
        for at, row in enumerate((new.to_numpy() - centre) / scale):
            weights = np.cumsum(np.exp(-((points - row) ** 2).sum(axis=1) / (2 * bandwidth**2)))
            margins[at] = scores[np.searchsorted(weights, (1 - _ALPHA) * weights[-1])]
        return base.predict(new)[:, None] + margins[:, None] * [-1, 1]

    return intervals


def kernel(workload):
    """`predict`. The loop has its scores sorted and its features scaled beforehand, and gives the same
    intervals. crepes' intervals are by another method. Median of 3.
    """
    new, bandwidth = draw(workload.sized(10_000), 3)[0], 6.0
    model, loop = conformal("regression", method="kernel", bandwidth=bandwidth), _per_row_loop(bandwidth)
    np.testing.assert_allclose(model.predict(new[:200])[["lower", "upper"]], loop(new[:200]), atol=1e-6)
    X, y = calibration_rows("regression")
    knn = WrapRegressor(base_model("regression"))
    residuals = y - knn.predict(X)
    knn.calibrate(X, y, de=DifficultyEstimator().fit(X.to_numpy(), residuals=residuals, scaler=True))
    ours, looped, crepes = median_times(
        [lambda: model.predict(new), lambda: loop(new), lambda: knn.predict_int(new, confidence=0.9)], 3
    )
    work = f"Kernel intervals, {len(X):,} by {len(new):,} rows"
    yield faster(work, ours, "per-row NumPy loop", looped)
    yield faster(work, ours, "crepes, kNN-normalised", crepes)


def kernel_memory(workload):
    """The peak of Python's and NumPy's allocations in `predict`, by `tracemalloc`."""
    model, new = conformal("regression", 20_000, method="kernel"), draw(workload.sized(200_000), 3)[0]
    tracemalloc.start()
    model.predict(new)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    work = f"Kernel intervals, 20,000 by {len(new):,} rows: memory beyond the data"
    yield Row(work, f"{peak:.0f} MB")


def class_conditional(workload):
    """`predict`, and crepes' one call without smoothing. Median of 3."""
    new, model = draw(workload.sized(100_000), 3)[0], conformal("binary", method="mondrian")
    crepes = WrapClassifier(base_model("binary"))
    crepes.calibrate(*calibration_rows("binary"), class_cond=True)
    ours, alone, theirs = median_times(
        [
            lambda: model.predict(new),
            lambda: model.base.predict_proba(new),
            lambda: crepes.predict_set(new, confidence=0.9, smoothing=False),
        ],
        3,
    )
    yield faster(f"Class-conditional sets, {len(new):,} rows", ours, "crepes", theirs)
    yield faster("The same rows through XGBoost alone", alone, "crepes", theirs)


ROWS = {
    "kernel": kernel,
    "kernel-memory": kernel_memory,
    "class-conditional": class_conditional,
}
