"""Measure a candidate, and move an alias to it only on a pass."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from mlflow_conformal.columns.labels import check_own_column, weight_column
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import load_model, load_spec
from mlflow_conformal.flavor.answer_log import TIMESTAMP
from mlflow_conformal.gating.checks import for_candidate, read_policy
from mlflow_conformal.gating.decision import Decision, Examination
from mlflow_conformal.gating.history import examine_history, not_conformal
from mlflow_conformal.gating.moves import Examine, decide, is_plain
from mlflow_conformal.gating.rows import examine_rows, find_served_log, kept_log
from mlflow_conformal.measure.chunks import Progress, open_data, select_rows
from mlflow_conformal.measure.prediction_sources import served_rows
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel
from mlflow_conformal.model.thresholds import CALIBRATED, Threshold, in_force
from mlflow_conformal.options.versions import EvidenceOptions, GateOptions, Policy
from mlflow_conformal.pages.showing import showing_on_failure
from mlflow_conformal.spellings import as_known
from mlflow_conformal.store.aliases import check_alias
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.registry import ModelRef, registered_name, resolve
from mlflow_conformal.store.version_tags import published_thresholds
from mlflow_conformal.validation import given_keywords, parse_keywords


def gate(
    model_uri: str,
    data: object = None,
    *,
    alias: str = "champion",
    target: str | None = None,
    stream: str | None = None,
    dry_run: bool = False,
    override: str | None = None,
    policy: str | os.PathLike[str] | None = None,
    coverage_margin: float | None = None,
    by_class: bool | None = None,
    segment: str | Sequence[str] | None = None,
    segment_margin: float | None = None,
    compare: bool | None = None,
    accept_improvement: bool | None = None,
    width_margin: float | None = None,
    brier_margin: float | None = None,
    min_coverage: float | None = None,
    max_width: float | None = None,
    max_brier: float | None = None,
    max_full_share: float | None = None,
    min_rows: int | None = None,
    min_label_share: float | None = None,
    windows: int | None = None,
    max_age: str | timedelta | None = None,
    time: str | None = None,
    weight: str | None = None,
    labels: Any = None,
    labels_table: str | None = None,
    labels_query: str | None = None,
    id: str | Sequence[str] | None = None,
    label_time: str | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    predictions: bool = False,
    column: Mapping[str, str] | None = None,
    served_by: str | None = None,
    ledger: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    time_format: str | None = None,
    timezone: str | None = None,
    table: str | None = None,
    query: str | None = None,
    progress: Progress | None = None,
) -> Decision:
    """Check a registered version, record the decision, and give it ``alias`` if every check passes.

    A refusal is a result, not an exception. The keywords from ``coverage_margin`` to ``max_age`` are the
    policy, and each replaces its key in the file ``policy``.

    Example:
        promoted = mc.gate("models:/churn/2", "holdout.csv").promoted

    Args:
        model_uri: The candidate, as ``models:/NAME/VERSION``.
        data: Labelled rows that neither training nor calibration used. Without them, the evidence is the
            candidate's own monitoring history.
        alias: The alias to move. Its holder is the incumbent.
        target: The label column; by default the model's.
        stream: The history, or the stream of the ``ledger``, to use without ``data``.
        dry_run: Decide, but record and move nothing.
        override: A reason to promote whatever the checks say.
        policy: A YAML file with any of the policy's settings.
        coverage_margin: How far coverage may fall short of the target; by default ``0.3 * alpha``.
        by_class: Check the coverage of each class.
        segment: Columns whose values are each checked.
        segment_margin: The margin of a class or segment; by default twice ``coverage_margin``.
        compare: Whether to compare with the incumbent, as is the default.
        accept_improvement: Pass a candidate that misses its target coverage, if it is surely closer to it
            than an incumbent that fails. Every other check still applies.
        width_margin: How much wider than the incumbent, as a share of its width; by default 0.1.
        brier_margin: How much worse a Brier score, as a share of the incumbent's; by default 0.05.
        min_coverage: The least coverage, whatever the model's alpha.
        max_width: The largest mean width.
        max_brier: The largest Brier score.
        max_full_share: The largest share of sets with every class; by default ``1 - 2.5 * alpha``.
        min_rows: The fewest labelled rows; by default 100.
        min_label_share: The least share of the rows that has a label; by default 0.5.
        windows: How many settled windows to use without ``data``; by default 30.
        max_age: How old the newest labels in those may be; by default ``7d``.
        time: The column of the rows' times, by whose days intervals widen; by default the model's.
        weight: The column that says how many rows each row stands for, or ``"none"``.
        labels, labels_table, labels_query, id, label_time: Labels that are kept apart, as in ``monitor``.
        since, until: Use only the rows whose ``time`` is from ``since`` on, and before ``until``.
        predictions: Take ``data`` as a prediction log, even if it holds the features.
        column: A log's own names for the outputs, as in ``{"probability": "score"}``.
        served_by: The version whose log ``data`` is; by default the one that the candidate refreshes.
        ledger: In place of ``data``, the rows of that version which ``monitor`` has kept here.
        encoding, delimiter, decimal, time_format, timezone, table, query: How to read ``data``, as in
            ``monitor``.
        progress: Is called with a few words on each step.
    """
    keywords = dict(locals())
    check_alias(alias)
    if override is not None and not (isinstance(override, str) and override.strip()):
        raise InputError(f"override must be the reason for it, in words, got {override!r}. Say why.")
    options, evidence = parse_keywords(GateOptions, keywords), parse_keywords(EvidenceOptions, keywords)
    if data is not None and stream is not None:
        raise InputError(f"stream picks a history to use in place of data, got both ({stream!r}). Give one.")
    if data is not None and evidence.ledger:
        raise InputError("ledger gives the rows in place of data, got both. Give one.")
    has_rows = data is not None or evidence.ledger
    if not has_rows and (evidence.rows.labels is not None or evidence != EvidenceOptions()):
        raise InputError("target and the options for reading need data, got none. Give the labelled rows.")
    rules = read_policy(options.policy, given_keywords(Policy, keywords))
    with store_errors() as unwritten, showing_on_failure(None if dry_run else registered_name(model_uri)):
        candidate = resolve(model_uri)
        spec = _calibration(candidate)
        known = (*spec.inputs, *spec.reference.summary.by_segment)
        segments = tuple(dict.fromkeys(as_known(name, known) for name in rules.segment))
        rules = replace(for_candidate(rules, spec.reference), segment=segments)
        if evidence.ledger:
            data, evidence = kept_log(candidate, spec, options.stream, evidence)
        if data is None:
            examine: Examine = partial(examine_history, candidate, spec, options.stream, rules)
        else:
            examine = _on_rows(candidate, data, evidence, rules, progress)
        decision = decide(candidate, alias, examine, rules, override, dry_run=options.dry_run)
    return replace(decision, notes=(*decision.notes, *unwritten))


def _calibration(candidate: ModelRef) -> Calibration:
    if candidate.version is None:
        raise InputError(
            f"The gate takes a registered version, got {candidate.name!r}. Use models:/NAME/VERSION."
        )
    if (spec := load_spec(candidate.uri)) is None:
        raise InputError(
            f"{candidate.uri} is not a conformal model. Calibrate it first: mlflow-conformal calibrate "
            f"{candidate.uri} DATA --target COL."
        )
    return spec


def _on_rows(
    candidate: ModelRef, data: object, options: EvidenceOptions, policy: Policy, progress: Progress | None
) -> Examine:
    named = resolve(options.served_by) if options.served_by else None
    server = named or candidate
    if own := served_rows(data, server, options.reading, options.rows.since, or_earlier=not named):
        options = replace(options, served_by=own[0].uri, time=options.time or TIMESTAMP)
    source, model = own[1] if own else open_data(data, options.reading), load_model(candidate.uri)
    if (target := options.target or model.target) is None:
        raise InputError(f"{candidate.uri} does not know its label column. Name it with target (--target).")
    time = options.time or model.spec.time_column
    rows = select_rows(source, options.reading, options.rows, time)
    weight = weight_column(options.weight, calibrated_with=model.spec.reference.summary.is_weighted)
    others = (*policy.segment, time, *options.rows.id)
    check_own_column(weight, (target, *model.spec.inputs, *others))
    log = find_served_log(candidate, model.spec, source, options, (*others, weight))

    def examine(incumbent: ModelRef | None) -> Examination:
        obstacle = log.obstacle(incumbent) if log and incumbent else None
        rival, served = _loaded(incumbent) if incumbent and not obstacle else (obstacle, CALIBRATED)
        return examine_rows(
            rows,
            model,
            rival,
            target=target,
            policy=policy,
            log=log.columns if log else None,
            served=served,
            weight=weight,
            time=options.time or (time and source.find(time)),
            progress=progress,
        )

    return examine


def _loaded(incumbent: ModelRef) -> tuple[ConformalModel | str, Threshold]:
    """Return the incumbent and the threshold that it is served with, or why it cannot be had."""
    try:
        return load_model(incumbent.uri), in_force(published_thresholds(incumbent), datetime.now(UTC))
    except InputError as error:
        why = not_conformal(incumbent) if is_plain(incumbent) else f"The incumbent cannot be loaded: {error}"
        return why, CALIBRATED
