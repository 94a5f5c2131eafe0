"""A spec on disk: ``spec.json``, and its arrays in ``arrays.npz``. Nothing is pickled."""

import hashlib
import io
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError
from mlflow_conformal.model import model_schema
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.scoring import Scorer
from mlflow_conformal.model.tabular.input_schema import Schema
from mlflow_conformal.model.thresholds import Controlled, Localized, Mondrian, Split, Thresholds, Weighted
from mlflow_conformal.stats.conformal.kernel import Kernel
from mlflow_conformal.stats.conformal.quantile import GroupScores
from mlflow_conformal.stats.conformal.recalibration import Recalibrator
from mlflow_conformal.stats.conformal.scores import Difficulty
from mlflow_conformal.stored import damaged

SPEC_FILE = "spec.json"
ARRAYS_FILE = "arrays.npz"

Arrays: TypeAlias = dict[str, NDArray[Any]]
Stored: TypeAlias = Mapping[str, Any]

# The fields that are stored as they are. The others hold arrays.
_PLAIN = model_schema.Calibration.stored_keys().keys() - {"scorer", "thresholds", "sample", "arrays_sha256"}
_OPTIONAL_HASHES = ("rounded_hashes", "output_hashes", "fitted_hashes")
_FAULTS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    EOFError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)


def save_spec(spec: Calibration, folder: str | os.PathLike[str]) -> None:
    arrays: Arrays = {"scores": spec.scores, "calibration_hashes": spec.calibration_hashes}
    arrays |= {name: hashes for name in _OPTIONAL_HASHES if (hashes := getattr(spec, name)) is not None}
    if spec.thresholds.weights is not None:
        arrays["weights"] = spec.thresholds.weights
    document = {
        **{name: getattr(spec, name) for name in _PLAIN},
        "scorer": _store_scorer(spec.scorer, arrays),
        "thresholds": _store_thresholds(spec.thresholds, arrays),
        "sample": None if spec.sample is None else _store_sample(spec.schema, spec.sample, arrays),
    }
    packed = io.BytesIO()
    np.savez_compressed(packed, **arrays)  # type: ignore[arg-type]
    document["arrays_sha256"] = hashlib.sha256(packed.getvalue()).hexdigest()
    try:
        text = model_schema.CALIBRATION.write(document)
    except ValueError as error:
        raise InputError(
            "A stored model must hold finite numbers. Check its labels and category levels."
        ) from error
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, ARRAYS_FILE).write_bytes(packed.getvalue())
    Path(folder, SPEC_FILE).write_text(text, encoding="utf-8")


def load_spec(folder: str | os.PathLike[str]) -> Calibration:
    document = model_schema.CALIBRATION.read(
        _read(Path(folder, SPEC_FILE), limits.STORED_JSON_BYTES), f"The model's {SPEC_FILE}"
    )
    packed = _read(Path(folder, ARRAYS_FILE), limits.STORED_ARRAY_BYTES)
    if hashlib.sha256(packed).hexdigest() != document.get("arrays_sha256"):
        raise damaged(f"The model's {ARRAYS_FILE}", f"it does not match the checksum in {SPEC_FILE}")
    try:
        return _checked(_spec(document, _unpack(packed)))
    except _FAULTS as error:
        raise damaged("The model's calibration", f"{type(error).__name__}: {str(error)[:200]}") from error


def _read(path: Path, limit: int) -> bytes:
    try:
        limits.enforce(path.stat().st_size, limit, f"bytes in {path.name}", "This file is not ours.")
        return path.read_bytes()
    except OSError as error:
        raise damaged(f"The model's {path.name}", f"it cannot be read ({error.strerror})") from error


def _unpack(packed: bytes) -> Arrays:
    with np.load(io.BytesIO(packed), allow_pickle=False) as archive:
        size = sum(member.file_size for member in archive.zip.infolist())
        limits.enforce(size, limits.STORED_ARRAY_BYTES, "bytes of arrays", "This file is not ours.")
        return dict(archive)


def _spec(stored: Stored, arrays: Arrays) -> Calibration:
    schema, options = stored["schema"], stored["options"]
    plain = {name: stored[name] for name in _PLAIN}
    plain |= {name: arrays.get(name) for name in _OPTIONAL_HASHES}
    limited = {name: options[name] for name in ("floor", "ceiling")}
    return Calibration(
        **plain,
        scorer=replace(_scorer(stored["scorer"], arrays), **limited, promise=stored["reference"].promise),
        thresholds=_thresholds(options["method"], stored["thresholds"], arrays),
        calibration_hashes=arrays["calibration_hashes"],
        sample=None if stored["sample"] is None else _sample(schema, stored["sample"], arrays),
    )


def _checked(spec: Calibration) -> Calibration:
    """Refuse parts that each read well but do not fit together."""
    scores = spec.scores
    if scores.shape != (spec.reference.n_calibration,) or not (np.diff(scores) >= 0).all():
        raise ValueError("the scores are not the sorted scores of the calibration rows")
    if spec.vocabulary.names != spec.reference.classes or not spec.output_columns:
        raise ValueError("the classes differ from those of the reference")
    if spec.score != spec.options["score"] or spec.alpha != spec.options["alpha"]:
        raise ValueError("the score or alpha differs from that of the options")
    spec.threshold(spec.alpha)
    return spec


def _store_scorer(scorer: Scorer, arrays: Arrays) -> Stored:
    stored: dict[str, Any] = {
        "score": scorer.score,
        "recalibrator": None,
        "difficulty": None,
        "penalty": scorer.penalty,
    }
    if fitted := scorer.recalibrator:
        arrays |= {f"recalibrator_{at}": table for at, table in enumerate(fitted.tables)}
        stored["recalibrator"] = {"method": fitted.method, "tables": len(fitted.tables)}
    if difficulty := scorer.difficulty:
        arrays |= {"difficulty_edges": difficulty.edges, "difficulty_effects": difficulty.effects}
        stored["difficulty"] = {"typical": difficulty.typical, "axes": scorer.axes}
    return stored


def _scorer(stored: Stored, arrays: Arrays) -> Scorer:
    if fitted := stored["recalibrator"]:
        tables = tuple(arrays[f"recalibrator_{at}"] for at in range(fitted["tables"]))
        return Scorer(stored["score"], Recalibrator(fitted["method"], tables), penalty=stored["penalty"])
    if fitted := stored["difficulty"]:
        difficulty = Difficulty(arrays["difficulty_edges"], arrays["difficulty_effects"], fitted["typical"])
        return Scorer(stored["score"], None, difficulty, fitted["axes"])
    return Scorer(stored["score"], penalty=stored["penalty"])


def _store_thresholds(thresholds: Thresholds, arrays: Arrays) -> Stored:
    if isinstance(thresholds, Mondrian):
        arrays |= {"group_scores": thresholds.groups.scores, "group_starts": thresholds.groups.starts}
        if thresholds.groups.weights is not None:
            arrays["group_weights"] = thresholds.groups.weights
        (by, names), *further = thresholds.columns.items() or [(None, ())]
        return {"by": by, "names": names, "further": dict(further), "rare_apart": thresholds.rare_apart}
    if isinstance(thresholds, Weighted):
        arrays |= {"kernel_features": thresholds.kernel.features, "kernel_scores": thresholds.scores}
        return {"bandwidth": thresholds.kernel.bandwidth, "axes": thresholds.axes}
    if isinstance(thresholds, Localized):
        local = _store_thresholds(thresholds.local, arrays)
        return {**local, "alpha": thresholds.alpha, "shifts": thresholds.shifts}
    if isinstance(thresholds, Controlled):
        arrays["ladder"] = thresholds.ladder
    return {}


def _thresholds(method: str, stored: Stored, arrays: Arrays) -> Thresholds:
    scores = arrays["scores"]
    if "ladder" in arrays:
        return Controlled(scores, ladder=arrays["ladder"])
    if method == "split":
        return Split(scores, arrays.get("weights"))
    if method == "mondrian":
        groups = GroupScores(arrays["group_scores"], arrays["group_starts"], arrays.get("group_weights"))
        columns = {} if stored["by"] is None else {stored["by"]: stored["names"], **stored["further"]}
        return Mondrian(scores, groups, columns, stored["rare_apart"], arrays.get("weights"))
    kernel = Kernel(arrays["kernel_features"], arrays["kernel_scores"], float(stored["bandwidth"]))
    weighted = Weighted(kernel, stored["axes"])
    if kernel.features.shape != (len(kernel.scores), len(weighted.axes)):
        raise ValueError("the kernel's features do not match its axes")
    return weighted if method == "kernel" else Localized(scores, weighted, stored["alpha"], stored["shifts"])


def _store_sample(schema: Schema, sample: pd.DataFrame, arrays: Arrays) -> Stored:
    names = {}
    for name, values in sample.items():
        if isinstance(values.dtype, pd.CategoricalDtype):
            names[name], values = values.cat.categories.tolist(), values.cat.codes
        arrays[f"sample_{schema.names.index(str(name))}"] = values.to_numpy()
    return {"categories": names}


def _sample(schema: Schema, stored: Stored, arrays: Arrays) -> pd.DataFrame:
    columns = {name: arrays[key] for at, name in enumerate(schema.names) if (key := f"sample_{at}") in arrays}
    for name, categories in stored["categories"].items():
        columns[name] = pd.Categorical.from_codes(columns[name], pd.Index(categories, dtype=object))
    return pd.DataFrame(columns)
