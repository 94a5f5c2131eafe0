"""The gate's checks and notes on labelled rows, which hold features or what was served."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from mlflow_conformal.columns.labels import ALL_ZERO, check_labels_match
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import load_spec
from mlflow_conformal.gating import rules
from mlflow_conformal.gating.checks import Check
from mlflow_conformal.gating.decision import Examination
from mlflow_conformal.gating.trial import Trial, TrialMeter
from mlflow_conformal.ledger.kept_rows import read_log
from mlflow_conformal.measure.chunks import LabelledRows, Progress
from mlflow_conformal.measure.prediction_sources import find_log
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel
from mlflow_conformal.model.log_refresh import FromSharedLog, Log
from mlflow_conformal.model.raw_outputs import FromOutputs
from mlflow_conformal.model.served import FromLog
from mlflow_conformal.model.thresholds import CALIBRATED, Threshold
from mlflow_conformal.names import DEFAULT_STREAM
from mlflow_conformal.options.versions import EvidenceOptions, Policy
from mlflow_conformal.sources import Source
from mlflow_conformal.spellings import fold
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.margins import compare_summaries
from mlflow_conformal.stats.metrics.overlap import copies_per_row, find_overlap
from mlflow_conformal.stats.metrics.summary import Summary
from mlflow_conformal.store.registry import ModelRef, refreshed_from, resolve, share_base
from mlflow_conformal.text import counted


def examine_rows(
    rows: LabelledRows,
    candidate: ConformalModel,
    incumbent: ConformalModel | str | None,
    *,
    target: str,
    policy: Policy,
    log: Log | None = None,
    served: Threshold = CALIBRATED,
    weight: str | None = None,
    time: str | None = None,
    progress: Progress | None = None,
) -> Examination:
    """Check a candidate on labelled rows. ``incumbent`` may be a sentence on why it cannot be loaded.

    ``served`` is the threshold that the incumbent is served with, and ``time`` the rows' column of times.
    """
    spec, source = candidate.spec, rows.source
    is_apart = rows.options.labels is not None
    if fold(target) in map(fold, (*spec.inputs, *(log.inputs if log and not is_apart else ()))):
        raise InputError(
            f"target must not be one of the model's inputs, got {target!r}. Name the label column."
        )
    target = rows.label_column(target, log.inputs if log else ())
    obstacle = incumbent if isinstance(incumbent, str) else None
    if isinstance(incumbent, ConformalModel):
        obstacle = _obstacle(source, candidate, incumbent, target, log)
    rival = incumbent if isinstance(incumbent, ConformalModel) and not obstacle else None
    # Sources ignore stray spaces, so a column that is also an input can be read as another kind.
    dated = time and f"{time}  "
    measure = TrialMeter(
        candidate, target, policy.segment, rival, None, log, served.values, weight, dated, policy.by_class
    )

    def run(measure: TrialMeter) -> Trial:
        outputs = len(candidate.classes) * (2 if rival else 1)
        return rows.reduce(measure.columns, target, measure, progress, outputs) or Trial()

    trial = run(measure)
    if trial.weightless and not trial.summary.total.rows:
        raise InputError(ALL_ZERO)
    check_labels_match(trial.summary, spec.reference)
    checks = [*rules.absolute_checks(trial.summary, trial.days, spec, policy)]
    on_incumbent = [*_rival_notes(candidate, rival, served)] if rival else []
    if trial.fault:
        obstacle = f"The incumbent cannot be measured on these rows: {trial.fault}"
    if obstacle:
        checks.append(rules.cannot_compare(obstacle))
    elif rival:
        checks += rules.target_checks(spec.reference, rival.spec.reference, policy)
        both, covers, promise = trial.comparison, trial.theirs.coverage or 0.0, spec.promise
        # Two models that act on different rows cannot be paired row by row.
        rates = both if promise.is_quantile else compare_summaries(trial.summary, Summary(trial.theirs))
        checks.append(rules.improvement_check(rates, spec.reference, rival.spec.reference, policy))
        ours = trial.days.rate("coverage", *trial.summary.total.evidence, spec.reference)
        if ours and (fair := rules.fair_coverage(ours, covers, spec.reference)) != covers:
            moved = run(replace(measure, shift=trial.shortfalls.shift_for(fair, spec.reference)))
            both, fair = moved.comparison, moved.theirs.coverage or fair
            cost, reach = (promise.cost, "give") if promise.decides else ("width", "cover")
            on_incumbent.append(
                f"The incumbent {promise.verb()} {covers:.1%} {'on' if promise.decides else 'of'} these "
                f"rows, so its {cost} is taken at the threshold that would {reach} {fair:.1%}."
            )
        checks += rules.relative_checks(both, trial.summary, spec.reference, policy, on_rows=True)
    checks.append(_leakage(trial, spec, on_log=log is not None))
    # A log may round its figures, so that its rows repeat where those of a calibration on features do not.
    if (log is not None) == spec.is_from_log:
        copies = copies_per_row(trial.sketch.counts, trial.sketch.rows, spec.calibration_hashes)
        checks += rules.repeats_check(copies)
    report = Report(trial.summary, spec.reference)
    notes = (
        *source.notes,
        *rows.notes,
        *(log.notes if log else ()),
        *on_incumbent,
        *rules.independence_notes(trial.days, spec.reference),
        *_data_notes(report),
    )
    data_hash = trial.sketch.digest + (f"{trial.weighted % 2**64:016x}" if weight else "")
    return Examination(tuple(checks), source.name, data_hash, report, notes)


def _leakage(trial: Trial, spec: Calibration, *, on_log: bool) -> Check:
    """Test rounded rows too, since an export may keep fewer digits than calibration saw."""
    if spec.fitted_hashes is not None and (fitted := find_overlap(trial.fitted, spec.fitted_hashes)).leaked:
        return rules.leakage_check(fitted, "training")
    known, known_rounded = spec.calibration_hashes, spec.rounded_hashes
    if on_log:
        if spec.output_hashes is None:
            message = "The candidate is too old to tell its calibration rows in a log. Gate on the features."
            return Check("leakage", "insufficient", message)
        known, known_rounded = spec.output_hashes
    exact = find_overlap(trial.sketch, known)
    rounded = exact if exact.leaked or known_rounded is None else find_overlap(trial.rounded, known_rounded)
    return rules.leakage_check(rounded if rounded.leaked else exact, "calibration")


def _rival_notes(candidate: ConformalModel, rival: ConformalModel, served: Threshold) -> Iterator[str]:
    if served.values:
        since = f"in force since {served.since:%Y-%m-%d %H:%M} UTC"
        yield f"The incumbent is measured as it is served, with the corrected threshold {since}."
    if candidate.task == "binary":
        ours, theirs = (each.spec.reference.classes[1] for each in (candidate, rival))
        if fold(ours) != fold(theirs):
            found = f"The candidate's probability is of {ours!r}, and the incumbent's of {theirs!r}."
            yield f"{found} Tell its users."


def _obstacle(
    source: Source, candidate: ConformalModel, incumbent: ConformalModel, target: str, log: Log | None
) -> str | None:
    if reason := rules.mismatch(candidate.spec.reference, incumbent.spec.reference):
        return reason
    ours, theirs = candidate.target, incumbent.target
    if ours and theirs and fold(theirs) not in (fold(ours), fold(target)):
        return (
            f"The incumbent predicts {theirs!r} and the candidate {ours!r}. If they are the same, name the "
            f"label column {theirs!r} and pass it as target."
        )
    inputs = FromSharedLog(log, incumbent.spec).inputs if log else incumbent.spec.inputs
    if absent := [name for name in inputs if source.find(name) is None]:
        return f"The rows lack the incumbent's columns {absent[:8]}. Add them."
    return None


def _data_notes(report: Report) -> list[str]:
    total = report.summary.labels
    lacking = {"label": total.rows - total.labelled}
    for column, tallies in report.summary.by_segment.items():
        placed = sum(tally.rows for tally in tallies.values())
        lacking[f"value of {column!r}, and so no segment"] = total.rows - placed
    blank = [f"{counted(rows, 'row has', 'rows have')} no {what}." for what, rows in lacking.items() if rows]
    return [*blank, *report.notes]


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
