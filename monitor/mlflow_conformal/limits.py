"""Sizes past which input is refused. Each is well above real use."""

from mlflow_conformal.errors import InputError

COLUMNS = 20_000
LINE_BYTES = 4 * 2**20
WHOLE_FILE_BYTES = 128 * 2**20
SHEET_CELLS = 5_000_000
EXPANSION = 250
CLASSES = 1_000
CATEGORY_LEVELS = 100_000
SEGMENT_VALUES = 200
GROUPS = 10_000
GROUP_COLUMNS = 4
# Their thresholds must fit a tag.
ADAPTED_GROUPS = 1_000
WATCHED_SEGMENT_VALUES = 1_000
WINDOWS_PER_JOB = 20_000
EXCLUSIONS = 1_000
# Escaped as JSON, a reason must fit a param.
REASON_CHARACTERS = 300
YAML_BYTES = 2**20
YAML_VALUES = 200_000
NESTING = 32
LEDGER_COPY_BYTES = 4 * 2**30
STORED_JSON_BYTES = 256 * 2**20
STORED_ARRAY_BYTES = 4 * 2**30


def enforce(count: int, limit: int, what: str, remedy: str) -> None:
    """Refuse a count past its limit."""
    if count > limit:
        raise InputError(f"The limit is {limit:,} {what}, got {count:,}. {remedy}")
