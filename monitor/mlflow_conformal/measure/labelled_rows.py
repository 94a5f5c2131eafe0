"""The rows that ``train``, ``calibrate`` and ``gate`` work on: those of a period, with their labels."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import pandas as pd

from mlflow_conformal.columns.ids import Key
from mlflow_conformal.columns.lookup import add_column
from mlflow_conformal.errors import InputError
from mlflow_conformal.measure.chunks import LabelTable, Progress, T, open_data, reduce_chunks
from mlflow_conformal.measure.label_join import LabelRules, LabelSource
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.options.rows import ReadOptions, RowOptions
from mlflow_conformal.sources import Source


@dataclass(frozen=True)
class LabelledRows:
    """``labels`` is the source that holds the target, and ``time`` names the rows' times if they have any."""

    source: Source
    labels: Source
    options: RowOptions = RowOptions()  # noqa: RUF009
    time: str | None = None

    @property
    def notes(self) -> list[str]:
        return [f"Only the rows whose {self.time!r} is {self._period} are used."] if self._period else []

    def label_column(self, target: str, taken: Iterable[str]) -> str:
        """Return the name to read the labels under. If they are kept apart, a log may use theirs too."""
        return f"{target} " if self.options.labels is not None and target in taken else target

    def read(self, columns: Mapping[str, Kind], target: str) -> pd.DataFrame:
        """Return the rows at once. ``target`` is one of the ``columns``."""
        wanted, since, labels, time = self._plan(columns, target)
        rows = _within(time, self.options.until, self.source.read(wanted, since=since))
        if time and not len(rows):
            raise InputError(
                f"No row of {self.source.name} has a {self.time!r} {self._period}. Check --since and --until."
            )
        if labels is not None:
            rows = LabelTable(labels, [rows]).attach(rows)
            if rows[target].isna().all():
                remedy = "Check --id and --labels."
                raise InputError(f"No row's {labels.rules.key} has a label in {self.labels.name}. {remedy}")
        return rows[list(columns)]

    def reduce(
        self,
        columns: Mapping[str, Kind],
        target: str,
        measure: Callable[[pd.DataFrame], T],
        progress: Progress | None = None,
        outputs: int = 0,
    ) -> T | None:
        """Return the sum of ``measure`` over chunks of the rows, of which some may be empty."""
        wanted, since, labels, time = self._plan(columns, target)
        until = self.options.until

        def within(rows: pd.DataFrame) -> T:
            return measure(_within(time, until, rows))

        return reduce_chunks(
            self.source, wanted, within, since=since, labels=labels, outputs=outputs, progress=progress
        )

    @property
    def _period(self) -> str:
        edges = {"from": self.options.since, "before": self.options.until}
        return " and ".join(f"{word} {time:%Y-%m-%d %H:%M} UTC" for word, time in edges.items() if time)

    def _plan(
        self, columns: Mapping[str, Kind], target: str
    ) -> tuple[dict[str, Kind], tuple[str, datetime] | None, LabelSource | None, str | None]:
        """Return the columns to read, where to start, the labels to join, and the name of the times."""
        wanted, options, labels = dict(columns), self.options, None
        if options.labels is not None:
            kind, key = wanted.pop(target), Key.of(options.id, self.time).added_to(wanted)
            given = options.label_time and add_column(key.columns, options.label_time, "time")
            labels = LabelSource(self.labels, LabelRules(key, target, kind, given, datetime.now(UTC)))
        time = add_column(wanted, self.time, "time") if self.time and self._period else None
        return wanted, (time, options.since) if time and options.since else None, labels, time


def select_rows(source: Source, reading: ReadOptions, options: RowOptions, time: str | None) -> LabelledRows:
    """Open the labels, if they are kept apart. ``time`` names the rows' times, if they have any."""
    bounded = options.since is not None or options.until is not None
    if bounded and time is None:
        raise InputError("since and until need the column that holds each row's time. Name it with --time.")
    labels = source
    if options.labels is not None:
        labels = open_data(
            options.labels, replace(reading, table=options.labels_table, query=options.labels_query)
        )
    return LabelledRows(source, labels, options, time)


def _within(time: str | None, until: datetime | None, rows: pd.DataFrame) -> pd.DataFrame:
    """Drop what the source's own ``since`` leaves: the later rows, and those without a time."""
    if time is None:
        return rows
    return rows[rows[time].notna() if until is None else rows[time] < until]
