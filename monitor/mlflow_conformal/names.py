"""Every metric, tag and artifact name. Programs and stored runs rely on them, so none may change."""

import hashlib
import re
from collections.abc import Mapping

# Metrics. MLflow draws one group of charts per prefix, in alphabetical order.
ACT_SHARE = "act/share"
ADAPT_FROZEN_COVERAGE = "adapt/frozen_coverage"
ADAPT_THRESHOLD = "adapt/threshold"
ADAPT_WIDTH_RATIO = "adapt/width_ratio"
BUDGET_COVERAGE = "budget/coverage"
BUDGET_LIMIT = "budget/limit"
BRIER = "calibration/brier"
ECE = "calibration/ece"
COVERAGE = "coverage/empirical"
COVERAGE_LOW = "coverage/low"
COVERAGE_HIGH = "coverage/high"
COVERAGE_TARGET = "coverage/target"
COVERAGE_GAP = "coverage/gap"
TARGETS = (COVERAGE_TARGET, "recall/target", "precision/target", "accuracy/target")
DRIFT_SHARE = "drift/share"
DRIFT_PREFIXES = ("drift", "missing_change")
LIKELY = "reliable/likely"
RELIABLE_SHARE = "reliable/share"
ROWS = "rows/total"
ROWS_LABELLED = "rows/labelled"
ROWS_COUNTED = "rows/counted"
ROWS_EFFECTIVE = "rows/effective"
ROWS_LATE = "rows/late"
ROWS_UNKNOWN_LABEL = "rows/unknown_label"
ROWS_UNPREDICTABLE = "rows/unpredictable"
ROWS_UNSEEN_CATEGORY = "rows/unseen_category"
ROWS_POOLED = "rows/pooled"
ROWS_CROSSED = "rows/crossed"
ROWS_UNBOUNDED = "rows/unbounded"
ACCURACY = "scores/accuracy"
AUC = "scores/auc"
BRIER_SKILL = "scores/brier_skill"
CALIBRATION_P = "scores/calibration_p_value"
CORRELATION = "scores/correlation"
DISCRIMINATION = "scores/discrimination"
INTERVAL_SCORE = "scores/interval_score"
LOG_LOSS = "scores/log_loss"
MISCALIBRATION = "scores/miscalibration"
RMSE = "scores/rmse"
UNCERTAINTY = "scores/uncertainty"
SET_SIZE = "sets/mean_size"
EMPTY_SHARE = "sets/empty_share"
FULL_SHARE = "sets/full_share"
WIDTH = "width/mean"
WIDTH_RATIO = "width/ratio"
WIDTH_QUANTILES = {0.1: "width/p10", 0.5: "width/p50", 0.9: "width/p90"}
WIDTH_QUANTILE_RATIOS = {0.1: "width/p10_ratio", 0.5: "width/p50_ratio", 0.9: "width/p90_ratio"}

# A model's figures at calibration, linked to the logged model.
REFERENCE_METRICS = {
    COVERAGE: "reference/coverage",
    "recall/empirical": "reference/recall",
    "precision/empirical": "reference/precision",
    "accuracy/empirical": "reference/accuracy",
    ACT_SHARE: "reference/act_share",
    WIDTH: "reference/width",
    BRIER: "reference/brier",
    ECE: "reference/ece",
}
REFERENCE_ROWS = "reference/rows"
REFERENCE_THRESHOLD = "reference/threshold"

# Tags on model versions and runs.
TAG_STATUS = "conformal.status"
TAG_ALERTS = "conformal.alerts"
# Short, since the table of models cuts a tag off after a few letters.
TAG_VERDICT = "conformal"
TAG_LAST_JOB = "conformal.last_job"
TAG_SERIES_RUN = "conformal.run_id"
TAGS_THRESHOLD = ("conformal.threshold", "conformal.threshold_copy")
TAG_ROLE = "conformal.role"
TAG_SERIES = "conformal.series"
TAG_MODEL = "conformal.model"
TAG_NAME = "conformal.name"
TAG_STREAM = "conformal.stream"
TAG_PULSE = "conformal.pulse"
TAG_FOLLOWS = "conformal.follows"
TAG_SUPERSEDED_BY = "conformal.superseded_by"
TAG_CATALOG = "conformal.catalog"
TAG_OWNER = "conformal.owner"
TAG_PREFIX = "conformal.prefix"
TAG_FORMER_ENDED = "conformal.former_ended"
TAG_ELECTION = "conformal.election"
TAG_RUN_DESCRIPTION = "mlflow.note.content"
TAG_HEAD = "conformal.head"
TAG_HAS_COPIES = "conformal.has_copies"
TAG_PUBLISHED = "conformal.published"
TAG_SOURCE = "conformal.source"
TAG_SOURCE_ID = "conformal.source_id"
TAG_CALIBRATION = "conformal.calibration"
TAG_REPAIRS = "conformal.repairs"
TAG_JUDGED_FROM = "conformal.judged_from"
TAG_GATE = "conformal.gate"
TAG_GATE_RUN = "conformal.gate_run_id"
TAG_DECISION = "conformal.decision"
TAG_DECIDED = "conformal.decided"
TAG_ALIAS = "conformal.alias"

# Artifacts of a series run and of a gate run.
REPORT_PAGE = "report.html"
REPORT_FACTS = "report.json"
EARLIER_REPORT = "earlier_report.html"
COVERAGE_PICTURE = "coverage.png"
VERSIONS_PICTURE = "versions.png"
RELIABILITY_PICTURE = "reliability.png"
ALERTS_FILE = "alerts.json"
DECISION_FILE = "decision.json"
DECISION_PAGE = "decision.md"

UNWEIGHTED = "none"
DEFAULT_STREAM = "default"
_PLAIN = re.compile(r"[A-Za-z0-9]+(?:[_-][A-Za-z0-9]+)*")


def slug(text: str) -> str:
    """Return a user's text as one part of a metric key, tag key or path. Distinct texts stay distinct.

    >>> slug("EU-west"), slug("../x"), slug("a|b")
    ('EU-west', 'x.d6b96a97', 'a_b.0eab8a0a')
    """
    if len(text) <= 60 and _PLAIN.fullmatch(text):
        return text
    readable = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40] or "_"
    return f"{readable}.{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def of_rate(name: str, rate: str) -> str:
    """Return the name of one of coverage's metrics, alerts or checks for another promise's rate.

    >>> of_rate(COVERAGE_LOW, "recall"), of_rate("coverage_under", "precision"), of_rate(BRIER, "recall")
    ('recall/low', 'precision_under', 'calibration/brier')
    """
    return re.sub("^coverage", rate, name)


def as_coverage(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return any promise's metrics under the names of coverage and width, for code that serves them all."""
    named = {re.sub("^(recall|precision|accuracy)", "coverage", name): x for name, x in metrics.items()}
    return named | ({WIDTH: metrics[ACT_SHARE]} if ACT_SHARE in metrics else {})


def class_coverage(label: str) -> str:
    return f"coverage_by_class/{slug(label)}"


def segment_coverage(column: str, value: str) -> str:
    return f"segment {slug(column)}/{slug(value)}"


def drift_score(column: str) -> str:
    return f"drift_score/{slug(column)}"


def missing_change(column: str) -> str:
    return f"missing_change/{slug(column)}"


def stream_tag(tag: str, stream: str) -> str:
    """Return the version tag that holds ``tag`` for one stream."""
    return tag if stream == DEFAULT_STREAM else f"{tag}.{slug(stream)}"


def unity_tag(key: str) -> str:
    """Return a version's tag as Unity Catalog can hold it, with no dot or hyphen.

    >>> unity_tag("conformal.status.EU-west")
    'conformal_status_EU__west'
    """
    return key.replace(".", "_").replace("-", "__")


def reliability_file(step: int) -> str:
    return f"reliability/window_{step:06d}.svg"


def drift_page(step: int) -> str:
    return f"drift/window_{step:06d}.html"
