"""Write docs/reference.md from the code: ``python -m scripts.reference``.

Functions, commands, fields, gauges and limits describe themselves. The meanings of bare names, such as
metrics, are in the template beside this file, and a name that it leaves out stops the script.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_args

import jinja2
import typer

import mlflow_conformal as mc
from mlflow_conformal import limits, names
from mlflow_conformal.alerts import KINDS
from mlflow_conformal.cli.app import app
from mlflow_conformal.monitoring.status import Overview, exposition
from mlflow_conformal.pages.health import STATUSES
from mlflow_conformal.series.state import WindowState

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "reference.md"
TEMPLATE = Path(__file__).with_name("reference.md.jinja")
# The interface test records there what each command really printed.
SNAPSHOT = ROOT / "tests" / "formats" / "interface.txt"
SECTION = re.compile(r"^(Args|Example):\n((?: +.*\n?)+)", re.M)


def markdown(text: str) -> str:
    return text.replace("``", "`")


def table(headers: list[str], rows: list[list[str]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in rows]
    return "\n".join(
        f"| {line} |" for line in (" | ".join(headers), " | ".join(["---"] * len(headers)), *lines)
    )


def code(words: Any) -> str:
    return ", ".join(f"`{word}`" for word in words)


def split_docstring(value: Any) -> tuple[str, dict[str, str], str]:
    """Return a docstring's prose, the entries under its ``Args``, and its example or doctest."""
    text, prompt, doctest = (inspect.getdoc(value) or "").partition(">>> ")
    sections = dict(SECTION.findall(text))
    entries = re.findall(r"^ {4}(\w[\w, ]*): (.*(?:\n {8}.*)*)", sections.get("Args", ""), re.M)
    example = textwrap.dedent(sections.get("Example", "")) or prompt + doctest
    return markdown(SECTION.sub("", text).strip()), dict(entries), example.strip()


def function_section(name: str, function: Any) -> str:
    prose, entries, example = split_docstring(function)
    parameters = {key: each for key, each in inspect.signature(function).parameters.items() if key != "self"}
    if differing := set(parameters) ^ {key for entry in entries for key in entry.split(", ")}:
        raise ValueError(f"The signature of {name} and its Args differ in {sorted(differing)}.")
    if not example:
        raise ValueError(f"The docstring of {name} has no example.")

    def spelled(key: str) -> str:
        default = parameters[key].default
        return key if default is inspect.Parameter.empty else f"{key}={default!r}"

    by_position = [spelled(key) for key, each in parameters.items() if each.kind is not each.KEYWORD_ONLY]
    call = ", ".join(by_position + ["*, ..."] * (len(by_position) < len(parameters)))
    rows = [[code(map(spelled, keys.split(", "))), markdown(text)] for keys, text in entries.items()]
    parts = [
        f"### {name}",
        f"`{name}({call})`",
        prose,
        rows and table(["Argument", "Meaning"], rows),
        f"```py\n{example}\n```",
    ]
    return "\n\n".join(filter(None, parts))


def functions(module: Any, prefix: str) -> str:
    members = {name: getattr(module, name) for name in module.__all__}
    return "\n\n".join(
        function_section(f"{prefix}.{name}", each)
        for name, each in members.items()
        if inspect.isfunction(each)
    )


def pinned(pattern: str) -> list[str]:
    return re.findall(f"^{pattern}$", SNAPSHOT.read_text(encoding="utf-8"), re.M)


def nested(paths: list[str]) -> str:
    """Return a table of dotted paths, with a row for each value that has fields of its own."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        parent, _, field = path.rpartition(".")
        groups.setdefault(parent, []).append(field)
    rows = [[f"`{parent}`" if parent else "the whole", code(fields)] for parent, fields in groups.items()]
    return table(["In", "Fields"], rows)


def classes() -> Iterator[str]:
    for name in mc.__all__:
        if inspect.isclass(kind := getattr(mc, name)):
            yield f"### mc.{name}\n\n{split_docstring(kind)[0]}"
            if paths := pinned(rf"{name}\.([\w.\[\]]+)"):
                yield nested(paths)
    yield function_section("ConformalModel.predict", mc.ConformalModel.predict)
    for name in dict.fromkeys(pinned(r"(\w+)\(\)\..+")):
        yield f"### The result of mc.{name}"
        yield nested(pinned(rf"{name}\(\)\.(.+)"))


def flag_row(parameter: Any) -> list[str]:
    if parameter.param_type_name == "argument":
        return [f"`{parameter.name.upper()}`", parameter.help or ""]
    value = "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"
    meaning = parameter.help or ""
    if parameter.required:
        meaning += " Required."
    elif parameter.default is not None and parameter.default is not False and "Default" not in meaning:
        meaning += f" Default: {'on' if parameter.default is True else parameter.default}."
    return [code(flag + value for flag in (*parameter.opts, *parameter.secondary_opts)), meaning]


def commands() -> Iterator[str]:
    for name, command in typer.main.get_command(app).commands.items():
        yield f"### mlflow-conformal {name}\n\n{markdown(inspect.cleandoc(command.help))}"
        yield table(["Argument or flag", "Meaning"], [flag_row(each) for each in command.params])
        if paths := pinned(rf"json {name}\.(.+)"):
            yield f"With `--json` it prints these fields:\n\n{nested(paths)}"


def gauges() -> str:
    text = exposition(Overview((), (), ()), datetime.now(UTC)).decode()
    rows = [[f"`{name}`", meaning] for name, meaning in re.findall(r"^# HELP (\S+) (.*)", text, re.M)]
    return table(["Gauge", "Meaning"], rows)


def names_in_code() -> set[str]:
    """Return the metrics, tags, alerts, statuses and variables that the page must explain."""
    constants = [value for name, value in vars(names).items() if name.isupper()]
    values = [
        each for value in constants for each in (value.values() if isinstance(value, dict) else [value])
    ]
    source = "".join(path.read_text(encoding="utf-8") for path in Path(mc.__file__).parent.rglob("*.py"))
    return {
        *(each for each in values if isinstance(each, str) and re.fullmatch(r"\w+/\w+|conformal\.\w+", each)),
        *KINDS,
        *STATUSES,
        *get_args(WindowState),
        *re.findall(r"MLFLOW_CONFORMAL_\w+", source),
    }


def size(count: int) -> str:
    return f"{count // 2**30} GiB" if count >= 2**30 else f"{count // 2**20} MiB"


def reference() -> str:
    template = TEMPLATE.read_text(encoding="utf-8")
    limit = {
        name: size(value) if name.endswith("_BYTES") else f"{value:,}"
        for name, value in vars(limits).items()
        if name.isupper()
    }
    unexplained = [name for name in names_in_code() if f"`{name}`" not in template]
    unexplained += [name for name in limit if f"limit.{name} " not in template]
    if unexplained:
        raise ValueError(f"Explain these in {TEMPLATE.name}: {sorted(unexplained)}.")
    return jinja2.Template(template, undefined=jinja2.StrictUndefined, keep_trailing_newline=True).render(
        functions=functions(mc, "mc"),
        statistics=functions(mc.stats, "mc.stats"),
        pictures=functions(mc.plots, "mc.plots"),
        classes="\n\n".join(classes()),
        commands="\n\n".join(commands()),
        webhook=nested(pinned(r"json webhook\.(.+)")),
        gauges=gauges(),
        limit=limit,
    )


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
