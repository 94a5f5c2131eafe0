"""What a job must say about rows and days that are not simply in its figures."""

from collections.abc import Iterable, Iterator
from datetime import timedelta

import numpy as np

from mlflow_conformal.diagnosis.advice import short_segment
from mlflow_conformal.measure.job_input import JobInput
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.series.controls import FORGET, excluded_time
from mlflow_conformal.series.correction import held_by
from mlflow_conformal.series.measurements import Measurements
from mlflow_conformal.series.state import State, Update
from mlflow_conformal.series.window_policy import NEARLY_ALL, WindowPolicy
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.overlap import COPIES_THAT_MATTER, copies_per_row
from mlflow_conformal.stats.metrics.summary import Reference, Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.text import counted, listed, when

_LISTED = 20
_UNLIKE_SHARE = 0.02
_ANOTHER_VERSION = (
    "The log's bounds or sets are not those that this version gives, so another version or threshold served "
    "them. Monitor that version, name the column that tells with --version-column, or give the features."
)


def other_exclusions(state: State) -> Iterator[str]:
    """Yield, for the report's notes, the exclusions that are not at its top."""
    others = [each for each in state.exclusions if each not in state.current_exclusions]
    yield from (each.sentence(state.definition.timezone) for each in others[-_LISTED:])
    if earlier := len(others[:-_LISTED]):
        yield f"The series also has {counted(earlier, 'earlier exclusion')}."


def exclusion_notes(update: Update, policy: WindowPolicy) -> Iterator[str]:
    windows = [each.window for each in update.records.values()]
    spans = sorted(each.span(policy.timezone) for each in update.state.exclusions)
    marked = [each for each in windows if each.excluded and each.step in update.summaries]
    edges = [(each.start, each.end) for each in marked if each.start and each.end]
    if wider := sum(end - start - excluded_time(spans, start, end) > timedelta() for start, end in edges):
        yield (
            f"A window is excluded whole, so other days go unjudged in {counted(wider, 'window')}. "
            "Windows of a day or less would keep them."
        )
    if judged := sum(not each.excluded and policy.excludes(each.start, each.end) for each in windows):
        yield (
            f"{counted(judged, 'window')} on the excluded days had already settled, and still "
            f"{'counts' if judged == 1 else 'count'}. To take that back, run this job once with --restate."
        )
    if policy.forgets_exclusions and update.before and update.before.exclusions != update.state.exclusions:
        yield (
            "The earlier exclusions are forgotten. Windows that have settled stay excluded, until a job has "
            f"both --exclude {FORGET} and --restate."
        )


def job_notes(
    rows: JobInput, measured: Measurements, update: Update, policy: WindowPolicy, *, is_served: bool
) -> tuple[str, ...]:
    source = rows.reducer.source
    return (
        *_late(update),
        *_left_out(measured, update, policy),
        *exclusion_notes(update, policy),
        *_waiting(rows, measured.summary.labels, update, policy),
        *_correction(measured, update, policy, is_served=is_served),
        *source.notes,
        *([_ANOTHER_VERSION] if _is_anothers_log(measured, update, source.calibration) else []),
        *(
            _repeats(measured, source.calibration)
            if source.calibration and source.knows_calibration_rows
            else ()
        ),
        *_segments(rows.reducer.layout.segments, measured.summary, policy.reference),
        *Report(measured.summary, policy.reference).notes,
        *rows.notes,
    )


def _late(update: Update) -> Iterator[str]:
    if revised := len(update.revised):
        yield f"{counted(revised, 'window was', 'windows were')} revised by late rows or labels."
    if unchecked := sum(each.unchecked for each in update.late.values()):
        yield (
            f"{counted(unchecked, 'row belongs', 'rows belong')} to windows that are already final, and "
            "went uncounted. If such rows are new, run again on all the rows with --restate."
        )
    if late := [each for each in update.late.values() if each.new or each.relabelled]:
        about = "" if all(each.exact for each in late) else "about "
        rows, labels = sum(each.new for each in late), sum(each.relabelled for each in late)
        found = ((rows, "late or changed row"), (labels, "late or corrected label"))
        lacking = " and ".join(about + counted(count, noun) for count, noun in found if count)
        yield (
            f"The figures leave out {lacking}, since {counted(len(late), 'window was', 'windows were')} "
            "already final. To count them, run again on all the rows with --restate."
        )


def _left_out(measured: Measurements, update: Update, policy: WindowPolicy) -> Iterator[str]:
    zone, left_out = policy.timezone, measured.left_out
    if left_out.without_time:
        yield f"{counted(left_out.without_time, 'row has', 'rows have')} no time, and went uncounted."
    if left_out.in_future:
        yield (
            f"{counted(left_out.in_future, 'row is', 'rows are')} later than {when(policy.as_of, zone)}, "
            "and left for a later job."
        )
    if left_out.weightless:
        yield f"{counted(left_out.weightless, 'row has', 'rows have')} a weight of 0, and went uncounted."
    if left_out.stray_time:
        yield (
            f"{counted(left_out.stray, 'row has', 'rows have')} a time years from the others, such as "
            f"{left_out.stray_time.date()}, and went uncounted."
        )
    if unpredictable := left_out.unpredictable.total():
        yield f"{counted(unpredictable, 'row')} could not be predicted, and went unjudged. {left_out.cause}"
    if measured.held_back:
        yield (
            f"{counted(measured.held_back, 'row is', 'rows are')} held back until a window is full. Give the "
            "same rows again with the next ones."
        )
    changed = (update.records[step] for step in update.summaries)
    if excluded := sum(each.excluded_from_alarms and not each.window.excluded for each in changed):
        why = "is older than those already judged" if policy.calendar else "nearly repeats a recorded one"
        yield f"{counted(excluded, 'window')} had no effect on alerts. A window that {why} is only logged."
    if newest := left_out.other_version and (left_out.newest_of_other_version or policy.as_of):
        yield (
            f"{counted(left_out.other_version, 'row is', 'rows are')} left out, because another version was "
            f"serving. The last is from {when(newest, zone)} or earlier."
        )
    if measured.plan.read_from:
        yield f"Rows before {when(measured.plan.read_from, zone)} were not read. --since all would read them."
    if not (measured.windows or measured.ledger_days):
        yield "The input has no rows to judge."


def _waiting(rows: JobInput, total: Tally, update: Update, policy: WindowPolicy) -> Iterator[str]:
    pending = {step: each for step, each in update.records.items() if each.closed and not each.window.settled}
    if rows.reducer.layout.target is None:
        yield (
            "The input has no labels. Name their column with --target, or their source with --labels and "
            "--id."
        )
    elif rows.labels and total.rows and not total.labelled:
        yield f"No row's {rows.labels.rules.key} has a label in --labels yet."
    elif pending and policy.label_delay is None:
        yield (
            f"{counted(len(pending), 'window is', 'windows are')} waiting for labels. A window settles when "
            f"{NEARLY_ALL:.0%} of its {policy.awaited_row}s have one and no class is missing. To settle it "
            "after a fixed time instead, set --label-delay."
        )
    elif skewed := [step for step in pending if step in update.skewed]:
        yield (
            f"{counted(len(skewed), 'window waits', 'windows wait')} for the labels of a class that has far "
            "fewer than usual. Check that each class's labels are being written."
        )
    given = set(update.steps.values())
    if absent := [each.window for step, each in pending.items() if step not in given]:
        start = f", from {when(absent[0].start, policy.timezone)}," if absent[0].start else ""
        yield (
            f"{counted(len(absent), 'pending window')}{start} can take labels only while the input holds the "
            "rows that they belong to. To give rows only once, keep them with --ledger."
        )


def _correction(
    measured: Measurements, update: Update, policy: WindowPolicy, *, is_served: bool
) -> Iterator[str]:
    correction, zone = update.state.correction, policy.timezone
    if policy.reset_threshold:
        yield "The threshold is back at calibration's."
    if correction is None or policy.calibration is None:
        return
    if correction.schedule:
        latest = correction.schedule[-1]
        which = "pooled threshold" if len(latest.values) > 1 else "threshold"
        yield (
            f"From {when(latest.since, zone)} the {which} is {latest.values[-1]:.4g}, against "
            f"{policy.calibration.threshold():.4g} at calibration."
        )
    if not is_served:
        yield "This threshold is not published: only the default stream of a registered version is served."
    if not policy.adapt:
        yield "The threshold is held, since this job lacks --adapt. To end correction, use --reset-threshold."
    settled = [each for each in update.records.values() if each.window.settled]
    if settled and (broken := held_by(max(settled, key=lambda each: each.window.step), update.records)):
        yield f"The threshold is held while these inputs look broken: {listed(broken)}. Mend them."
    otherwise = {update.steps[slot] for slot, each in measured.windows.items() if each.whole.served_otherwise}
    if otherwise:
        yield (
            f"In {counted(len(otherwise), 'window')} the log was not served with the corrected threshold, "
            "and is judged as it was served. Check that serving uses adapt."
        )
    if replayed := sum(update.records[step].replayed for step in set(update.steps.values()) - otherwise):
        yield (
            f"{counted(replayed, 'window')} had ended before a job worked out the threshold, so the figures "
            "there show what correction would have given."
        )


def _is_anothers_log(measured: Measurements, update: Update, spec: Calibration | None) -> bool:
    """Whether a log's own answers show that this version did not give them."""
    if spec is None or update.state.correction:
        return False
    summary = measured.summary
    if summary.counts.get("unlike_version", 0) > _UNLIKE_SHARE * summary.total.rows:
        return True
    width, own = summary.width, abs(spec.threshold()) * (1 if spec.promise.side else 2)
    is_constant = (spec.method, spec.score) == ("split", "absolute") and not spec.scorer.clips
    if not (is_constant and width.count > 1):
        return False
    # Rounded bounds scatter the width, and leave its mean alone.
    return abs(width.mean - own) > _UNLIKE_SHARE * own + 4 * width.standard_error


def _repeats(measured: Measurements, calibration: Calibration) -> Iterator[str]:
    if measured.windows:
        seen = measured.windows[max(measured.windows)].whole.fingerprint
        counts = np.unique(seen.rows ^ seen.labels, return_counts=True)[1]
        copies = copies_per_row(counts, seen.count, calibration.calibration_hashes)
        if seen.labels.all() and copies >= COPIES_THAT_MATTER:
            yield f"Rows repeat about {copies:.1f} times, and each copy counts as evidence. Drop the copies."
        if reused := sum(each.whole.reuses(calibration.rare_rows) for each in measured.windows.values()):
            yield (
                f"{counted(reused, 'window holds', 'windows hold')} rows that the model was calibrated on, "
                "which flatter it. Monitor later rows, with --since TIME."
            )


def _segments(columns: Iterable[str], summary: Summary, reference: Reference) -> Iterator[str]:
    for column in columns:
        if blank := summary.total.rows - sum(
            each.rows for each in summary.by_segment.get(column, {}).values()
        ):
            yield (
                f"{counted(blank, 'row has', 'rows have')} no value in {column!r}. Such rows count in "
                "overall coverage, and in no segment. To watch them too, fill the blanks with a name."
            )
        if column not in reference.summary.by_segment:
            yield (
                f"Each value of {column!r} is compared with its coverage when monitoring began. To compare "
                "it with calibration's, calibrate with --segment."
            )
        elif not reference.promise.decides and (
            short := short_segment(reference.summary, reference.alpha, [column])
        ):
            yield f"{short} at calibration, so only a further fall alerts. Calibrate with --method mondrian."
