"""The commands that make a model version, and the one that predicts with it."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from mlflow_conformal import names
from mlflow_conformal.cli.flags import Json, ModelUri, Output, with_flags
from mlflow_conformal.cli.output import (
    complain,
    print_json,
    print_notes,
    print_rows,
    print_table,
    progress,
    say,
)
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.calibration import CalibrationOptions, RuleOptions
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.options.training import PredictOptions, RecalibrateOptions, TrainOptions
from mlflow_conformal.text import exact_percent

if TYPE_CHECKING:
    from mlflow_conformal.training.train_result import TrainResult

_SHOWN_CLASSES = 20
_FIGURES = {
    names.ACT_SHARE: "Share acted on",
    names.WIDTH: "Mean width",
    names.SET_SIZE: "Mean set size",
    names.BRIER: "Brier score",
    names.ACCURACY: "Accuracy",
    names.RMSE: "RMSE",
}

Data = Annotated[str, Argument(help="A file, folder, glob, object-store URL or database URL.")]


@with_flags(TrainOptions)
def train(data: Data, *, json: Json = False, **flags: Any) -> None:
    """Fit XGBoost on a table, calibrate it, measure it on held-out rows and register it."""
    from mlflow_conformal.training.train import train as run_train
    from mlflow_conformal.validation import parse_options

    with progress() as show:
        result = run_train(data, parse_options(TrainOptions, flags), show)
    _print_result(result, "test", json)


@with_flags(RecalibrateOptions, CalibrationOptions, unfilled=CalibrationOptions)
def calibrate(
    model_uri: Annotated[
        str, Argument(help="A model, such as models:/churn@champion. Or give DATA alone: a model's outputs.")
    ],
    data: Annotated[
        str | None, Argument(help="The model's features, or its log: a file, folder, glob or URL.")
    ] = None,
    *,
    json: Json = False,
    **flags: Any,
) -> None:
    """Wrap a logged model, or refresh a conformal one on recent rows, as a new version.

    A conformal model keeps the settings not given. --recalibration none and --rule none turn those off.
    """
    from mlflow_conformal.training.recalibrate import recalibrate

    outputs_alone = data is None and not flags.get("ledger")
    if outputs_alone and model_uri.startswith(("models:/", "runs:/")):
        raise InputError(f"calibrate needs rows to calibrate {model_uri} on, got none. Give DATA after it.")
    model, rows = (None, model_uri) if outputs_alone else (model_uri, data)
    with progress() as show:
        result = recalibrate(model, rows, **flags, progress=show)
    _print_result(result, "calibration", json)


@with_flags(PredictOptions, RuleOptions, ReadOptions, unfilled=RuleOptions)
def predict(
    model_uri: ModelUri,
    data: Data,
    *,
    output: Output = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Write a prediction, with its interval or set, for every row."""
    from mlflow_conformal.training.predict import predict_rows

    frames = predict_rows(model_uri, data, flags, lambda text: complain(f"Note: {text}"))
    print_rows(frames, "prediction", output, {"model": model_uri}, json=json)


def _print_result(result: "TrainResult", part: str, as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
        return
    report, metrics = result.report, result.report.metrics
    promise = report.reference.promise
    made = "Registered" if result.created else "These rows and settings have already made"
    origin = f", from {result.source}" if result.source not in (None, result.model) else ""
    say(f"{made} {result.model} ({report.reference.task}){origin}.")
    if report.reference.task == "binary":
        say(f"Its probability is of the class {report.reference.classes[1]!r}; --positive chooses the other.")
    say(
        f"On {report.summary.labels.labelled:,} {part} rows, with a target of "
        f"{exact_percent(report.reference.target)}:\n"
    )
    classes = sorted(report.summary.by_class.items(), key=lambda item: -item[1].labelled)[:_SHOWN_CLASSES]
    tallies = [(f"{promise.row}s" if promise.decides else "all", report.summary.total)]
    tallies += [(f"class {label}", tally) for label, tally in classes if promise.positive is None]
    print_table(
        ["Rows", "Count", promise.rate.title(), "95% interval"],
        [
            [title, f"{each.labelled:,}", f"{each.coverage:.1%}", "{:.1%} to {:.1%}".format(*each.interval)]
            for title, each in tallies
            if each.labelled
        ],
    )
    shown = [
        key
        for key in _FIGURES
        if key in metrics and (key, report.reference.task) != (names.WIDTH, "multiclass")
    ]
    say(
        "\n"
        + " ".join(
            [*(f"{_FIGURES[key]} {metrics[key]:.4g}." for key in shown), f"Calibration: {report.verdict}."]
        )
    )
    say()
    print_notes(result.notes)
    say(f"Run: {result.url or result.run_id}")
