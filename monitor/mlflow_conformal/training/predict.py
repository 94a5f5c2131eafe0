"""Predict for every row of a source, a chunk at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from mlflow_conformal import flavor
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.reliable import Rule, reliable
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.options.calibration import RuleOptions
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.options.training import PredictOptions
from mlflow_conformal.sources import open_source
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.text import counted
from mlflow_conformal.training.training_rows import column_of
from mlflow_conformal.validation import given_keywords, parse_keywords


def predict_rows(
    model_uri: str, data: Any, flags: Mapping[str, Any], note: Callable[[str], None]
) -> Iterator[pd.DataFrame]:
    """Yield the columns ``keep`` and the predictions, indexed by row number.

    With a rule, given in ``flags`` or kept by the model, there is also the column ``reliable``. ``note`` is
    told what a reader should know, after the last row.
    """
    options = parse_keywords(PredictOptions, flags)
    if options.adapt and options.alpha is not None:
        raise InputError(
            f"adapt keeps coverage at the model's own alpha, got --alpha {options.alpha}. Leave one out."
        )
    source = open_source(data, parse_keywords(ReadOptions, flags))
    kept = list(dict.fromkeys(column_of(source, name, "keep") for name in options.keep))
    with store_errors():
        conformal = flavor.load_model(resolve(model_uri).uri, adapt=options.adapt)
    chosen = _rule(conformal.spec.options, given_keywords(RuleOptions, flags))
    if chosen is not None:
        chosen.check_task(conformal.task)
    inputs = conformal.spec.inputs
    as_input = {source.find(name): name for name in inputs}
    columns: dict[str, Kind] = {**{name: "text" for name in kept if name not in as_input}, **inputs}
    unseen = 0
    for chunk in source.chunks(columns, outputs=len(conformal.classes)):
        unseen += int(conformal.spec.schema.restore(chunk[list(inputs)])[1].sum())
        predictions = conformal.predict(chunk[list(inputs)], alpha=options.alpha)
        if chosen is not None:
            predictions["reliable"] = reliable(
                predictions, rule=chosen.name, limit=chosen.limit, min_probability=chosen.min_probability
            )
        if clash := [name for name in kept if name in predictions]:
            raise InputError(
                f"keep cannot name a column that the output has too, got {clash[0]!r}. Rename it first."
            )
        # An input was read as a float, which must not turn the id 7 into 7.0.
        copied = {
            name: chunk[as_input[name]].convert_dtypes() if name in as_input else chunk[name] for name in kept
        }
        yield pd.concat([pd.DataFrame(copied, index=chunk.index), predictions], axis=1)
    for each in source.notes:
        note(each)
    if unseen:
        rows = counted(unseen, "row has", "rows have")
        note(f"{rows} a category unseen at calibration.")


def _rule(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Rule | None:
    settings = {**stored, **given}
    if given and settings["rule"] is None:
        raise InputError(f"{' and '.join(given)} needs a rule, and the model keeps none. Add --rule.")
    return Rule.of(parse_keywords(RuleOptions, settings))
