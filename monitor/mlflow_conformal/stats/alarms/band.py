"""The range of true coverage that a healthy model may have."""

from functools import lru_cache

from scipy.special import betaincinv

from mlflow_conformal.stats.alarms.settings import AlarmSettings
from mlflow_conformal.stats.conformal.quantile import conformal_rank
from mlflow_conformal.stats.reference import Reference


def expected_coverage(reference: Reference) -> float:
    """Return ``1 - alpha``, or the measured coverage of a method that has no guarantee."""
    measured = reference.summary.total.coverage
    return reference.target if reference.guaranteed or measured is None else measured


@lru_cache(maxsize=64)
def healthy_band(reference: Reference, settings: AlarmSettings) -> tuple[float, float]:
    """Return the wider of the tolerance and the range that the luck of the calibration set allows.

    Given its calibration set, a model's coverage is Beta(k, n + 1 - k). It lies outside the band with
    probability ``false_alarm / 2`` at most. Ties at the threshold raise the top by their share. A decision
    has no top, since to keep it better than promised shows in its cost.
    """
    centre, tolerance = expected_coverage(reference), settings.coverage_tolerance(reference.alpha)
    tail, total = settings.false_alarm / 4, reference.summary.total
    if reference.guaranteed or not total.labelled:
        rows = reference.size
        rank = min(conformal_rank(rows, reference.alpha), rows)
        lowest = highest = (rank, rows + 1 - rank)
        ties = reference.tie_share
        if total.coverage and (reference.owed_by_class or reference.owed_by_column):
            # Each group rounds its own rank up, which adds up where groups are small.
            ties = max(ties, total.coverage - rank / rows)
    else:
        missed = total.labelled - total.covered
        lowest, highest = (total.covered, missed + 1), (total.covered + 1, missed)
        ties = 0.0  # They are part of the measured coverage.
    low = float(betaincinv(*lowest, tail)) if all(lowest) else 0.0
    high = float(betaincinv(*highest, 1 - tail)) if all(highest) else 1.0
    low, high = min(low, centre - tolerance), max(high, centre + tolerance) + ties + reference.promise.decides
    return round(max(low, 0.0), 12), round(min(high, 1.0), 12)
