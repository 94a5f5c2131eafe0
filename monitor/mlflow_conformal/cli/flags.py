"""A command's flags, made from groups of options; their order in its help; and ``--timeout``."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import Field
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from typer import Argument, Option
from typer.core import TyperCommand

from mlflow_conformal import watchdog
from mlflow_conformal.cli.output import give_up
from mlflow_conformal.durations import parse_duration
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.declaring import declared, is_required

Command = Callable[..., None]
Name = Annotated[str, Argument(help="The registered model's name.")]
ModelUri = Annotated[str, Argument(help="A model, such as models:/churn@champion or models:/churn/3.")]
Output = Annotated[
    Path | None, Option(help="A .csv, .tsv, .jsonl or .parquet file. Default: print CSV.", metavar="FILE")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
Timeout = Annotated[str, Option(help="Give up after this long without progress.", metavar="SPAN")]
TIMEOUT = "10min"
# What most people need of each command that has many flags.
COMMON_FLAGS = {
    "train": ("target", "name", "time", "alpha", "promise", "positive", "drop"),
    "calibrate": ("target", "name", "time", "since", "alpha", "promise", "positive"),
    "monitor": ("time", "window", "labels", "id", "segment", "slack", "webhook", "repair", "dry_run"),
    "gate": ("alias", "target", "time", "policy", "dry_run", "override"),
    "predict": ("output", "keep", "alpha"),
}


class CommonFlagsFirst(TyperCommand):
    """A command whose help leads with its ``COMMON_FLAGS``."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        given = self.get_params(ctx)
        flags = {each.name: each for each in given if each.param_type_name == "option"}
        common = [flags.pop(name) for name in COMMON_FLAGS.get(self.name or "", ()) if name in flags]
        sections = {
            "Arguments": [each for each in given if each.param_type_name == "argument"],
            "Common options": common,
            "Other options" if common else "Options": list(flags.values()),
        }
        for title, parameters in sections.items():
            if records := [record for each in parameters if (record := each.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(records)


def with_timeout(command: Command) -> Command:
    """Run a command under the watchdog, unless it takes ``timeout`` and applies that itself."""
    own = inspect.signature(command).parameters
    if "timeout" in own:
        return command

    @functools.wraps(command)
    def run(*, timeout: str, **values: Any) -> None:
        on_stall = functools.partial(give_up, json=bool(values.get("json")))
        with watchdog.watching(span_of_a_second_or_more(timeout, "timeout"), on_stall):
            command(**values)

    flag = inspect.Parameter("timeout", inspect.Parameter.KEYWORD_ONLY, default=TIMEOUT, annotation=Timeout)
    return _taking(run, [*own.values(), flag])


def span_of_a_second_or_more(text: str, setting: str) -> timedelta:
    if (span := parse_duration(text, setting)) < timedelta(seconds=1):
        raise InputError(f"{setting} must be a second or more, got {text!r}. Try 1h.")
    return span


def with_flags(*groups: type, unfilled: type | None = None) -> Callable[[Command], Command]:
    """Give a command a flag for each option of the groups. Those that were given reach it as ``**flags``.

    The defaults of the group ``unfilled`` are left out, where the command takes them from a file or a model.
    """
    options = {each.name: each for group in groups for each in declared(group)}

    def with_these(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            flags = {name: values.pop(name) for name in options}
            given = {name: _value(options[name], each) for name, each in flags.items() if each is not None}
            command(**values, **given)

        own = list(inspect.signature(command).parameters.values())[:-1]
        first = sum(each.kind is not each.KEYWORD_ONLY for each in own)
        made = [_parameter(each, group is not unfilled) for group in groups for each in declared(group)]
        return _taking(run, [*own[:first], *made, *own[first:]])

    return with_these


def _taking(command: Command, parameters: list[inspect.Parameter]) -> Command:
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _parameter(option: Field[Any], defaults: bool) -> inspect.Parameter:
    """Every value stays text, so that a bad one gets the same message as in Python and YAML."""
    flag, about = f"--{option.name.replace('_', '-')}", option.metadata
    kinds = {get_origin(each) or each for each in (option.type, *get_args(option.type))}
    kind: Any = bool if bool in kinds else list[str] if kinds & {tuple, Mapping} else str
    default = option.default if defaults and isinstance(option.default, str | int | float) else None
    if kind is bool and default is not False:
        flag = f"{flag}/--no-{flag[2:]}"
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if is_required(option) else default,
        annotation=Annotated[kind | None, Option(flag, help=about["help"], metavar=about["metavar"])],
    )


def _value(option: Field[Any], value: Any) -> Any:
    if get_origin(option.type) is not Mapping:
        return value
    for each in value:
        if "=" not in each:
            flag = option.name.replace("_", "-")
            raise InputError(f"--{flag} takes NAME=VALUE, got {each!r}. {option.metadata['remedy']}")
    return dict(each.split("=", 1) for each in value)
