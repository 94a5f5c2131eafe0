"""The commands that carry out advice: complete for the job that gave it, and safe to paste into a shell."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, TypeAlias
from zoneinfo import ZoneInfo

from mlflow_conformal import limits
from mlflow_conformal.diagnosis.advice import Advice
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.options.calibration import CalibrationOptions
from mlflow_conformal.options.declaring import declared
from mlflow_conformal.text import when

_ESCAPES = {"\n": r"\n", "\t": r"\t"}
_UNQUOTABLE = re.compile(r"['\\]")


@dataclass(frozen=True)
class Variable:
    """A value that cannot be written down. The shell runs no command until its user has set it."""

    name: str
    meaning: str


Flags: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class JobSource:
    """How another command can read the rows of a job on the registered model ``name``.

    ``data`` is None where the ``flags`` name a ledger. ``log`` holds the further flags of a prediction log,
    and is None for rows that the model predicts from. ``columns`` are the flags that hold for any copy of the
    rows, and ``segments`` the model's own that the rows have. A source ``grows`` if it keeps earlier rows.
    """

    name: str
    alias: str | None = None
    data: str | Variable | None = None
    flags: Flags = field(default_factory=dict)
    columns: Flags = field(default_factory=dict)
    log: Flags | None = None
    has_features: bool = True
    has_scores: bool = True
    segments: tuple[str, ...] = ()
    grows: bool = False


@dataclass(frozen=True)
class Split:
    """Rows to learn from, ``since`` one time and before the ``cut``. The gate takes those from then on.

    Rows without times have neither. They are ``at_hand`` if the job's source holds them.
    """

    since: datetime | None = None
    cut: datetime | None = None
    zone: str = "UTC"
    at_hand: bool = True


def with_commands(
    advice: Advice,
    model: str,
    spec: Calibration,
    source: JobSource | None,
    split: Split,
    *,
    miscalibrated: bool = False,
    by: str | None = None,
) -> Advice:
    """Add the command that makes a new version, and the gate's on other rows; or say why there is none.

    ``by`` is the column of a segment that has fallen apart from the rest.
    """
    if advice.cause not in ("recalibrate", "retrain"):
        return advice
    if source is None:
        return replace(advice, note="The gate takes registered versions, so register this model first.")
    retrain, since = advice.cause == "retrain", _from(split)
    if retrain and spec.fitted_hashes is None:
        note = (
            f"Retrain it with the code that made it, on rows {since}, since the train command would "
            "fit another kind of model. Then calibrate the new model, and gate it on later rows."
        )
        return replace(advice, note=note)
    # A log's probabilities have been through the recalibrator, which only the features can fit anew.
    refits = miscalibrated and spec.scorer.recalibrator is not None
    needs_features = retrain or refits or not source.has_scores
    if not split.at_hand or (needs_features and not source.has_features):
        held = "its features" if needs_features or source.log is None else "what it served"
        elsewhere = Variable("DATA", f"a file or folder of the model's labelled rows {since}, with {held}")
        log = None if needs_features else source.log
        source = replace(source, data=elsewhere, flags={}, log=log, segments=())
    elif needs_features:
        source = replace(source, log=None)
    rows = {**source.flags, **source.columns, **(source.log or {})}
    earlier = {**rows, "since": _time(split.since, split.zone), "until": _time(split.cut, split.zone)}
    if retrain:
        first = ["train", source.data, *_flags({"name": source.name, "features_of": model, **earlier})]
        first += _flags(_settings(spec, source))
    else:
        first = [
            "calibrate",
            model,
            source.data,
            *_flags(earlier),
            *_flags(_changes(spec, miscalibrated, by)),
        ]
    later = source.data if split.cut else Variable("LATER_DATA", "later rows of the same kind")
    served_by = None if source.log is None else model
    judged = {**rows, "since": _time(split.cut, split.zone), "served_by": served_by, "alias": source.alias}
    second = ["gate", f"models:/{source.name}/latest", later, *_flags(judged)]
    variables = dict.fromkeys(each for each in (*first, *second) if isinstance(each, Variable))
    notes = [
        *(f"Set {each.name} to {each.meaning}." for each in variables),
        f"The first command registers a new version of {source.name}. The second checks the newest version "
        f"on later rows, and gives it the alias {source.alias or 'champion'} only if it passes.",
    ]
    return replace(advice, command=_line(first), gate_command=_line(second), note=" ".join(notes))


def _from(split: Split) -> str:
    return f"from {when(split.since, split.zone)} on" if split.since else "from after the change"


def _changes(spec: Calibration, miscalibrated: bool, by: str | None) -> Flags:
    """A refresh keeps every setting that it is not given."""
    changes: dict[str, Any] = {"recalibration": "auto"} if miscalibrated else {}
    if by and by not in spec.by:
        # One threshold for all would cover the fallen segment at the others' expense, and leave it short.
        changes |= {"method": "mondrian", "by": (*spec.by, by)[-limits.GROUP_COLUMNS :]}
    return changes


def _settings(spec: Calibration, source: JobSource) -> Flags:
    """Return the model's own settings, less those that ``train`` would choose anyway."""
    own = {
        each.name: value
        for each in declared(CalibrationOptions)
        if (value := spec.options.get(each.name)) != each.default or each.name in ("alpha", "method")
    }
    positive = spec.options["positive"] if spec.positive_column != 1 else None
    return {
        "task": spec.task,
        "class_weight": spec.class_weight,
        **own,
        "by": spec.by,
        "positive": None if positive is None else str(positive),
        "standardize": None,
        "no_standardize": not spec.options["standardize"],
        "segment": source.segments,
    }


def _time(time: datetime | None, zone: str) -> str | None:
    """A bare date is read in the command's ``--timezone``, which is the job's."""
    if time is None:
        return None
    local = time.astimezone(ZoneInfo(zone))
    return local.isoformat() if any((local.hour, local.minute, local.second)) else str(local.date())


def _flags(values: Flags) -> Iterator[str | Variable]:
    for name, value in values.items():
        for each in value if isinstance(value, tuple) else [value]:
            if each is not None and each is not False:
                yield f"--{name.replace('_', '-')}"
                if each is not True:
                    yield each if isinstance(each, Variable) else str(each)


def _line(words: list[str | Variable | None]) -> str:
    return " ".join(_quoted(each) for each in ("mlflow-conformal", *words) if each is not None)


def _quoted(word: str | Variable) -> str:
    r"""Return one word for a shell. A control character is spelled out, since a terminal would act on it.

    >>> print(_quoted("it's $5"), _quoted("a\nb'"), _quoted(Variable("DATA", "")))
    'it'"'"'s $5' $'a\nb\x27' "${DATA:?}"
    """
    if isinstance(word, Variable):
        return f'"${{{word.name}:?}}"'
    if word.isprintable():
        return shlex.quote(word)
    return f"$'{''.join(map(_escaped, word))}'"


def _escaped(character: str) -> str:
    if character.isprintable() and not _UNQUOTABLE.match(character):
        return character
    spelled = (rf"\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))
    return _ESCAPES.get(character) or "".join(spelled)
