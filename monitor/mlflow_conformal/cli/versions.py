"""The commands that make a version, predict with it, and move an alias to it or back."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from mlflow_conformal import names
from mlflow_conformal.cli import console
from mlflow_conformal.errors import InputError
from mlflow_conformal.options import versions
from mlflow_conformal.options.rows import ReadOptions
from mlflow_conformal.text import exact_percent

if TYPE_CHECKING:
    from mlflow_conformal.gating.decision import Decision
    from mlflow_conformal.training.registering import TrainResult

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


@console.with_flags(versions.TrainOptions)
def train(data: Data, *, json: console.Json = False, **flags: Any) -> None:
    """Fit XGBoost on a table, calibrate it, measure it on held-out rows and register it."""
    from mlflow_conformal.training.train import train as run_train
    from mlflow_conformal.validation import parse_options

    with console.progress() as show:
        result = run_train(data, parse_options(versions.TrainOptions, flags), show)
    _print_result(result, "test", json)


@console.with_flags(
    versions.RecalibrateOptions, versions.CalibrationOptions, unfilled=versions.CalibrationOptions
)
def calibrate(
    model_uri: Annotated[
        str, Argument(help="A model, such as models:/churn@champion. Or give DATA alone: a model's outputs.")
    ],
    data: Annotated[
        str | None, Argument(help="The model's features, or its log: a file, folder, glob or URL.")
    ] = None,
    *,
    json: console.Json = False,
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
    with console.progress() as show:
        result = recalibrate(model, rows, **flags, progress=show)
    _print_result(result, "calibration", json)


@console.with_flags(versions.PredictOptions, versions.RuleOptions, ReadOptions, unfilled=versions.RuleOptions)
def predict(
    model_uri: console.ModelUri,
    data: Data,
    *,
    output: console.Output = None,
    json: console.Json = False,
    **flags: Any,
) -> None:
    """Write a prediction, with its interval or set, for every row."""
    from mlflow_conformal.training.calibration_rows import predict_rows

    if output and output.resolve() == Path(data).resolve():
        raise InputError(f"--output must not replace the input, got {str(output)!r}. Name another file.")
    frames = predict_rows(model_uri, data, flags, lambda text: console.complain(f"Note: {text}"))
    console.print_rows(frames, "prediction", output, {"model": model_uri}, json=json)


def _print_result(result: "TrainResult", part: str, as_json: bool) -> None:
    if as_json:
        console.print_json(result.to_dict())
        return
    report, metrics = result.report, result.report.metrics
    promise, task = report.reference.promise, report.reference.task
    made = "Registered" if result.created else "These rows and settings have already made"
    origin = f", from {result.source}" if result.source not in (None, result.model) else ""
    console.say(f"{made} {result.model} ({task}){origin}.")
    if task == "binary":
        positive = report.reference.classes[1]
        console.say(f"Its probability is of the class {positive!r}; --positive chooses the other.")
    console.say(
        f"On {report.summary.labels.labelled:,} {part} rows, with a target of "
        f"{exact_percent(report.reference.target)}:\n"
    )
    classes = sorted(report.summary.by_class.items(), key=lambda item: -item[1].labelled)[:_SHOWN_CLASSES]
    tallies = [(f"{promise.row}s" if promise.decides else "all", report.summary.total)]
    tallies += [(f"class {label}", tally) for label, tally in classes if promise.positive is None]
    console.print_table(
        ["Rows", "Count", promise.rate.title(), "95% interval"],
        [
            [title, f"{each.labelled:,}", f"{each.coverage:.1%}", "{:.1%} to {:.1%}".format(*each.interval)]
            for title, each in tallies
            if each.labelled
        ],
    )
    shown = [key for key in _FIGURES if key in metrics and (key, task) != (names.WIDTH, "multiclass")]
    figures = "".join(f"{_FIGURES[key]} {metrics[key]:.4g}. " for key in shown)
    console.say(f"\n{figures}Calibration: {report.verdict}.\n")
    if result.recalibration:
        _print_recalibration(result.recalibration)
    console.print_notes(result.notes)
    console.say(f"Run: {result.url or result.run_id}")


def _print_recalibration(stages: tuple[dict[str, Any], ...]) -> None:
    rows = []
    for each in stages:
        figures = [f"{each[key]:.4f}" for key in ("brier", "ece", "accuracy")]
        rows.append([each["stage"], each["method"], *figures, each["flipped"]])
    console.print_table(["Recalibration", "Method", "Brier", "ECE", "Accuracy", "Flipped"], rows)
    console.say("")


@console.with_flags(versions.GateOptions, versions.Policy, versions.EvidenceOptions, unfilled=versions.Policy)
def gate(
    model_uri: Annotated[str, Argument(help="The candidate, as models:/NAME/VERSION.")],
    data: Annotated[
        str | None, Argument(help="Labelled rows. Without them, the candidate's monitoring history is used.")
    ] = None,
    *,
    markdown: Annotated[
        Path | None, Option(help="Append the decision to this file, as Markdown.", metavar="FILE")
    ] = None,
    json: console.Json = False,
    **flags: Any,
) -> None:
    """Give a candidate the alias only if it passes. Exits 3 on a refusal, 4 on too little evidence."""
    from mlflow_conformal.gating.gate import gate as run_gate

    if markdown is not None:
        _check_writable(markdown)
    with console.progress() as show:
        decision = run_gate(model_uri, data, **flags, progress=show)
    if markdown is not None:
        _append(markdown, decision.to_markdown())
    if json:
        console.print_json(decision.to_dict())
    else:
        print_decision(decision)
    raise typer.Exit(decision.exit_code)


def print_decision(decision: "Decision") -> None:
    from mlflow_conformal.gating.decision import HEADERS, headline, reasons, table

    for paragraph in (headline(decision), *reasons(decision)):
        console.say(f"{paragraph}\n")
    console.print_table(HEADERS, table(decision))
    console.say()
    if decision.incumbent:
        console.say(f"Incumbent: {decision.incumbent}")
    console.print_notes(decision.notes)
    if decision.repeated:
        console.say(f"This decision was already recorded at {decision.decided_at}.")
    if decision.url:
        console.say(f"Record: {decision.url}")


def rollback(
    name: console.Name,
    alias: Annotated[str, Option(help="The alias to move.", metavar="NAME")] = "champion",
    reason: Annotated[str | None, Option(help="Why, for the record.", metavar="TEXT")] = None,
    to: Annotated[
        int | None, Option(help="The earlier holder to return to. Safe to repeat.", metavar="VERSION")
    ] = None,
    json: console.Json = False,
) -> None:
    """Return an alias to its previous holder."""
    from mlflow_conformal.gating.moves import rollback as run_rollback

    result = run_rollback(name, alias=alias, reason=reason, to=to)
    if json:
        console.print_json(result.to_dict())
        return
    replaced = f", in place of {result.replaced}" if result.replaced else ""
    console.say(f"{result.model} holds the alias {result.alias} again{replaced}.")
    console.print_notes(result.notes)
    console.say(f"Record: {result.url or result.run_id}")


def _check_writable(path: Path) -> None:
    """Find out before the alias moves, and leave no empty file behind."""
    existed = path.exists() or path.is_symlink()
    try:
        path.open("a").close()
    except OSError as error:
        raise InputError(
            f"--markdown must be a file to write, got {str(path)!r} ({error.strerror})."
        ) from None
    if not existed:
        path.unlink()


def _append(path: Path, text: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(f"{text}\n")
    except OSError as error:
        # The decision stands, so the exit code must still be its own.
        console.complain(f"The summary was not written to {str(path)!r} ({error.strerror}).")
