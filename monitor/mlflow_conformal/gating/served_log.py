"""A prediction log as the gate's evidence: which version served it, and which others it can speak for."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import pyarrow as pa

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import load_spec
from mlflow_conformal.ledger.as_log import read_log
from mlflow_conformal.measure.prediction_sources import find_log
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.log_refresh import Log
from mlflow_conformal.model.raw_outputs import FromOutputs
from mlflow_conformal.model.served import FromLog
from mlflow_conformal.names import DEFAULT_STREAM
from mlflow_conformal.options.gating import EvidenceOptions
from mlflow_conformal.sources import Source
from mlflow_conformal.store.registry import ModelRef, refreshed_from, resolve, share_base


@dataclass(frozen=True)
class ServedLog:
    """``named`` says that the user named the ``server``, so that it is no guess."""

    server: ModelRef
    named: bool
    columns: Log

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
    if (found := find_log(candidate, spec, source, asked, others)) is None:
        return None
    if isinstance(found, FromOutputs):
        return ServedLog(candidate, True, found)
    server = resolve(options.served_by) if options.served_by else refreshed_from(candidate)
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
    log = find_log(server, served, source, replace(asked, predictions=True), others)
    assert log is not None
    if isinstance(log, FromLog):
        note = f"The rows are taken as a log of what {server.title} served. If not, give --served-by."
        log = replace(log, notes=(note,))
    return ServedLog(server, options.served_by is not None, log)


def kept_log(
    candidate: ModelRef, spec: Calibration, stream: str | None, options: EvidenceOptions
) -> tuple[pa.Table, EvidenceOptions]:
    """Return a log from the ledger, and the options that say whose it is and what its columns are."""
    server = resolve(options.served_by) if options.served_by else refreshed_from(candidate) or candidate
    if (served := load_spec(server.uri)) is None:
        server, served = candidate, spec
    address, stream = str(options.ledger), stream or DEFAULT_STREAM
    named = {"target": options.target, "time": options.time, "weight": options.weight}
    log = read_log(address, server, served, stream, options.rows, **named)
    return log.table, replace(
        options, served_by=server.uri, target=log.target, time=log.time, weight=log.weight
    )
