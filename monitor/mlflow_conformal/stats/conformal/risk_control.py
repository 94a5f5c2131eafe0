"""Thresholds for precision, and for accuracy among the rows acted on, which are no quantiles.

This is Learn then Test (Angelopoulos et al., 2021). A threshold that acts on k calibration rows, e of them
wrongly, is shown to keep ``1 - alpha`` if ``P(Binomial(k, alpha) <= e)`` is within the risk that it holds.
Thresholds are tested from the strictest on. A few starts share the risk; one that passes hands its risk to
the next, and one that fails loses it (the fallback procedure of Wiens, 2003).
"""

import math

import numpy as np
from scipy.special import bdtr, bdtrin

from mlflow_conformal.stats.arrays import Bools, Floats, Ints

RISK = 0.1
# Where the starts lie, on a log scale of rows. Early ones serve few rows, and late ones a narrow margin.
_STARTS = np.array([0.0, 0.2, 0.5])
_THRESHOLDS = 100
_ALPHAS = np.r_[1:10, 10:1000:5] / 1000


def threshold_ladder(scores: Floats, right: Bools, alpha: float) -> Floats:
    """Return (2, levels): ascending alphas with ``alpha`` among them, and the threshold of each, or NaN.

    ``scores`` lie between 0 and 1, and a row is acted on if its score is within the threshold. Among such
    rows, ``1 - alpha`` or more are ``right``, but for a chance of ``RISK`` over calibration sets.
    """
    order, alphas = np.argsort(scores), np.union1d(_ALPHAS, [alpha])
    scores, errors = scores[order], np.cumsum(~right[order]).astype(np.int64)
    return np.array([alphas, [_threshold(scores, errors, each) for each in alphas.tolist()]])


def _threshold(scores: Floats, errors: Ints, alpha: float) -> float:
    rows, share = len(scores), RISK / len(_STARTS)
    # Each test is at the fewest rows that can afford some number of errors. Tests in between only fail more.
    afforded = np.unique(np.geomspace(1, rows * alpha + 1, _THRESHOLDS).astype(np.int64)) - 1
    places = np.unique(np.append(np.ceil(bdtrin(afforded, share, alpha)).clip(1, rows), rows)).astype(
        np.int64
    )
    starts = places.searchsorted(places[0] * (rows / places[0]) ** _STARTS)
    risks = np.bincount(starts, minlength=len(places)) * share
    # No threshold can part rows that tie.
    counts = scores.searchsorted(scores[places - 1], side="right")
    chances, held, most = bdtr(errors[counts - 1], counts, alpha), 0.0, 0
    for count, chance, risk in zip(counts.tolist(), chances.tolist(), risks.tolist(), strict=True):
        held = held + risk if chance <= held + risk else 0.0
        most = count if held else most
    if not most:
        return math.nan
    if most == rows:
        return 1.0
    # Half-way, so that a log's rounding cannot move rows that tie across it.
    return float(min((scores[most - 1] + scores[most]) / 2, np.nextafter(scores[most], 0)))
