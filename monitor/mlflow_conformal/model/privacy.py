"""Which input values could point to a person, and so stay out of a stored model and its pages."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.scoring import BaseModel
from mlflow_conformal.model.tabular.fitted_inputs import fitted_inputs
from mlflow_conformal.model.tabular.input_schema import Schema
from mlflow_conformal.options.calibration import CalibrationOptions
from mlflow_conformal.stats.arrays import Bools, Ints
from mlflow_conformal.stats.outcomes import Groups

WITHHELD = "(withheld)"
# A value that fewer rows share is rare, unless it is a fiftieth of them and occurs twice.
FEWEST_SHARING = 10
ROWS_TO_JUDGE = 50
_FEW_UNSEEN = 0.02
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|index|uuid))$|[a-z](Id|ID)$")
_PERSONAL_NAME = re.compile(
    r"""(^|[\W_])(e-?mail|phone|address|ssn|passport|iban|surname|(first|last|full)[\W_]?name
    |(user|customer|client|patient|member|employee|account|card|phone)[\W_]?(id|name|number|no))$""",
    re.IGNORECASE | re.VERBOSE,
)
_PERSONAL_TEXT = re.compile(
    r"""\w@\w | :// | (\d{1,3}\.){3}\d          # an address
    | \d{7} | (\d[ ()-]{0,2}){9} | [\da-f]{8}-[\da-f]{4}- | [\da-f]{16}     # a long number or key
    | (\w+\W+){6}\w                             # a sentence""",
    re.IGNORECASE | re.VERBOSE,
)


def is_personal(column: str, text: str) -> bool:
    """Say whether a value reads as an identifier or as free text, or its column is named for one."""
    return bool(_PERSONAL_NAME.search(column) or _PERSONAL_TEXT.search(text[:200]))


def is_id(column: pd.Series) -> bool:
    """Say whether a column names its rows: mostly distinct text, or whole numbers that count them."""
    values = column.dropna()
    if len(values) < ROWS_TO_JUDGE:
        return False
    distinct = values.nunique()
    if not pd.api.types.is_float_dtype(values):
        return bool(distinct > len(values) / 2)
    if distinct <= len(values) / 2 or (values % 1).any():
        return False
    counts_rows = values.max() - values.min() < 2 * len(values) or values.is_monotonic_increasing
    return bool(_ID_NAME.search(str(column.name)) or (distinct == len(values) and counts_rows))


def shareable(column: str, groups: Groups, least: float | None = None) -> Bools:
    """Mark the names that are not personal, and that ``least`` rows share or that are not rare."""
    least = least or min(max(len(groups.codes) / 50, 2), FEWEST_SHARING)
    common: Bools = np.bincount(groups.codes + 1, minlength=len(groups.names) + 1)[1:] >= least
    common[common] = [not is_personal(column, groups.names[at]) for at in np.flatnonzero(common)]
    return common


def reference_sample(schema: Schema, frame: pd.DataFrame, rows: Ints) -> pd.DataFrame:
    """Return some rows in comparable form, with other text withheld, and without numbers that identify."""
    columns: dict[str, object] = {}
    for name, values in schema.comparable(frame.iloc[rows]).items():
        if isinstance(values.dtype, pd.CategoricalDtype):
            groups = Groups(values.cat.codes.to_numpy(np.int64), tuple(values.cat.categories))
            texts = np.where(shareable(str(name), groups), np.array(groups.names, object), WITHHELD)
            codes, names = pd.factorize(texts)
            columns[str(name)] = pd.Categorical.from_codes(
                np.append(codes, -1)[groups.codes], pd.Index(names, object)
            )
        elif not (is_id(values) or (is_personal(str(name), "") and values.nunique() > 2)):
            columns[str(name)] = values.to_numpy()
    return pd.DataFrame(columns)


def with_needed_levels(base: BaseModel, frame: pd.DataFrame, options: CalibrationOptions) -> Schema:
    """Return the schema with only the levels that the base model holds or needs, or that are shareable."""
    has_axes = options.score == "normalized" or options.method in ("kernel", "localized")
    fitted, given, schema = fitted_inputs(base.model), base.schema.select(frame), base.schema
    for at, column in enumerate(base.schema.columns):
        if column.levels is None or column.cells:
            continue
        known = Vocabulary(
            tuple(each for each in fitted.encoded.get(column.name, ()) if isinstance(each, str))
        )
        common = shareable(column.name, groups := column.groups(given[column.name]))
        # Levels that leave out many rows would only have those reported as unseen, in every job.
        lacking = np.mean(~np.append(common, True)[groups.codes])
        common &= has_axes or (options.reference_rows > 0 and lacking <= _FEW_UNSEEN)
        levels = zip(column.levels, common, strict=False)
        kept = tuple(each for each, ok in levels if ok or not isinstance(each, str) or known.find(each) >= 0)
        if kept == column.levels:
            continue
        # As plain text, a pandas category needs no list of levels.
        fewer = replace(column, levels=kept or None, dtype=column.dtype.replace("category", "object"))
        lean = replace(schema, columns=(*schema.columns[:at], fewer, *schema.columns[at + 1 :]))
        if column.dtype != "category" or (at not in fitted.coded and _answers_alike(base, lean, frame)):
            schema = lean
    return schema


def _answers_alike(base: BaseModel, schema: Schema, frame: pd.DataFrame) -> bool:
    try:
        return np.array_equal(base.answer(frame).output, replace(base, schema=schema).answer(frame).output)
    except InputError:
        return False
