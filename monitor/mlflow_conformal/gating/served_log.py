"""A prediction log as the gate's evidence: which version served it, and which others it can speak for."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import pandas as pd

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import load_spec
from mlflow_conformal.ledger.as_log import read_log
from mlflow_conformal.measure.prediction_sources import find_log
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.log_layout import VECTOR
from mlflow_conformal.model.served import FromLog, served_columns
from mlflow_conformal.model.tabular.outputs import class_columns
from mlflow_conformal.names import DEFAULT_STREAM
from mlflow_conformal.options.gating import EvidenceOptions
from mlflow_conformal.sources import Source
from mlflow_conformal.store.registry import ModelRef, refreshed_from, resolve, share_base


@dataclass(frozen=True)
class ServedLog:
    """``named`` says that the user named the ``server``, so that it is no guess."""

    server: ModelRef
    named: bool
    columns: FromLog

    def obstacle(self, incumbent: ModelRef) -> str | None:
        """Return why the log cannot show what the incumbent serves, if it cannot."""
        if not share_base(incumbent, self.server):
            return (
                f"The log is {self.server.title}'s, and the incumbent {incumbent.title} has another base "
                "model. Gate on rows with the features."
            )
        if not self.named and incumbent != self.server:
            return (
                f"The log could be {self.server.title}'s or the incumbent {incumbent.title}'s. Name the "
                "version that served it with --served-by."
            )
        return None


def find_served_log(
    candidate: ModelRef,
    spec: Calibration,
    source: Source,
    options: EvidenceOptions,
    others: Iterable[str | None],
) -> ServedLog | None:
    """Return None for rows with the candidate's features. Another model's log must never pass for its own."""
    asked = replace(options.log, predictions=True) if options.served_by else options.log
    if (found := find_log(spec, source, asked, others)) is None:
        return None
    server = resolve(options.served_by) if options.served_by else refreshed_from(candidate)
    if server is None and VECTOR in found.columns and tuple(spec.inputs) == class_columns(spec.vocabulary):
        # Its features are the log's probabilities, here in one column.
        server = candidate
    if server is None or (served := load_spec(server.uri)) is None:
        raise InputError(
            f"{source.name} is a prediction log, and nothing shows that it is one of {candidate.title}'s "
            f"base model. Add the features {list(spec.inputs)[:8]}; or, if the candidate itself served it, "
            f"give --served-by {candidate.uri}."
        )
    if not share_base(candidate, server):
        raise InputError(
            f"A log speaks only for the version that served it and its refreshes, and {candidate.title} is "
            f"no refresh of {server.title}. Gate on rows with the features."
        )
    log = served_columns(served, source.columns, options.log.column)
    note = f"The rows are taken as a log of what {server.title} served. If not, give --served-by."
    return ServedLog(server, options.served_by is not None, replace(log, notes=(note,)))


def kept_log(
    candidate: ModelRef, spec: Calibration, stream: str | None, options: EvidenceOptions
) -> tuple[pd.DataFrame, EvidenceOptions]:
    """Return a log from the ledger, and the options that say whose it is and what its columns are."""
    server = resolve(options.served_by) if options.served_by else refreshed_from(candidate) or candidate
    if (served := load_spec(server.uri)) is None:
        server, served = candidate, spec
    address, stream = str(options.ledger), stream or DEFAULT_STREAM
    rows, target, time = read_log(
        address, server, served, stream, options.rows, target=options.target, time=options.time
    )
    return rows, replace(options, served_by=server.uri, target=target, time=time)
