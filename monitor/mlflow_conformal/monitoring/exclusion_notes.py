"""What a job must say about excluded days."""

from collections.abc import Iterator
from datetime import timedelta

from mlflow_conformal.series.exclusions import FORGET, excluded_time
from mlflow_conformal.series.state import State, Update
from mlflow_conformal.series.window_policy import WindowPolicy
from mlflow_conformal.text import counted

_LISTED = 20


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
