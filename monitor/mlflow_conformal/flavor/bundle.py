"""The copy of this package that a saved model carries: only the definitions that serving reaches."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from mlflow_conformal.flavor.layout import LOADER

_PACKAGE = Path(__file__).parents[1]
# An import inside a function is not followed. It is how a method marks what no served model runs.
_ENTRIES = ((LOADER, "_load_pyfunc"), (f"{LOADER}.answer_log", "PredictionLog"))
# Stands for what a statement that defines no name is there for.
_EFFECT = ""


@cache
def serving_code() -> dict[Path, str]:
    """Return the text of each file of the copy, by its path below the folder that goes on ``sys.path``.

    The copy has no ``__init__.py`` at its top, which makes it a namespace package: Python takes one only
    when no installed package has its name.
    """
    needed: defaultdict[str, set[str]] = defaultdict(set)
    waiting = list(_ENTRIES)
    while waiting:
        module, name = waiting.pop()
        if name not in needed[module]:
            needed[module].add(name)
            waiting.append((module, _EFFECT))
            for statement, names in _statements(module):
                if name in names:
                    waiting += _uses(module, statement, name)
    return {
        _file(module).relative_to(_PACKAGE.parent): "".join(_kept_lines(module, names))
        for module, names in needed.items()
    }


def _file(module: str) -> Path:
    path = _PACKAGE.parent.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def _statements(module: str) -> list[tuple[ast.stmt, set[str]]]:
    return [(each, _defined(each)) for each in ast.parse(_file(module).read_bytes()).body]


def _is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] == _PACKAGE.name and _file(str(module)).is_file()


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return set(map(_bound, statement.names))
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {x.id for each in targets for x in ast.walk(each) if isinstance(x, ast.Name)}
    return {_EFFECT}


def _bound(imported: ast.alias) -> str:
    return imported.asname or imported.name.partition(".")[0]


def _uses(module: str, statement: ast.stmt, name: str) -> Iterator[tuple[str, str]]:
    """Yield the module and the name of all that a statement needs in order to define a name."""
    if isinstance(statement, ast.ImportFrom) and _is_ours(source := str(statement.module)):
        imported = next(each.name for each in statement.names if _bound(each) == name)
        yield (inner, _EFFECT) if _is_ours(inner := f"{source}.{imported}") else (source, imported)
    modules = _imported_modules(module)
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            yield module, node.id
        elif (
            isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in modules
        ):
            yield modules[node.value.id], node.attr


@cache
def _imported_modules(module: str) -> dict[str, str]:
    imports = (each for each, _ in _statements(module) if isinstance(each, ast.ImportFrom))
    named = {_bound(each): f"{line.module}.{each.name}" for line in imports for each in line.names}
    return {name: whole for name, whole in named.items() if _is_ours(whole)}


def _kept_lines(module: str, names: set[str]) -> Iterator[str]:
    """Yield the needed statements, each with the comments and blank lines above it."""
    lines, start = _file(module).read_text("utf-8").splitlines(keepends=True), 0
    for statement, defined in _statements(module):
        if defined & names:
            if isinstance(statement, ast.ImportFrom):
                used = [each for each in statement.names if _bound(each) in names]
                yield ast.unparse(ast.ImportFrom(statement.module, used, 0)) + "\n"
            else:
                yield from lines[start : statement.end_lineno]
        start = statement.end_lineno or 0
