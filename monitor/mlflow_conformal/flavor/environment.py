"""What a saved model needs where this package is not installed: a copy of its code, and its requirements."""

import ast
import platform
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import yaml

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.fetching import LOADER

_PACKAGE = Path(__file__).parents[1]
# An import inside a function is not followed. It is how a method marks what no served model runs.
_ENTRIES = ((LOADER, "_load_pyfunc"), (f"{LOADER}.answer_log", "PredictionLog"))
# Stands for what a statement that defines no name is there for.
_EFFECT = ""
CONDA_FILE, PYTHON_FILE, REQUIREMENTS_FILE = "conda.yaml", "python_env.yaml", "requirements.txt"

_ALWAYS = ("mlflow", "numpy", "pandas", "pyarrow", "pydantic", "scikit-learn", "scipy", "threadpoolctl")
_OUR_NAME = "mlflow-conformal"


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


def bundle_code(folder: Path, code_paths: Sequence[str | Path]) -> None:
    """Copy the code that a served model runs, and the user's own, into a folder for ``sys.path``."""
    for source, text in serving_code().items():
        copy = folder / source
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text, "utf-8")
    for path in (Path(each).resolve() for each in code_paths):
        if not path.exists() or (folder / path.name).exists():
            raise InputError(f"code_paths must exist, each under a name of its own, got {str(path)!r}.")
        if path.is_dir():
            shutil.copytree(path, folder / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(path, folder)


def pinned(libraries: Iterable[str]) -> list[str]:
    """Return the installed versions of what every model needs, and of ``libraries``."""
    return [f"{name}=={_version(name).partition('+')[0]}" for name in sorted({*_ALWAYS, *libraries})]


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        # Installed under another name, as xgboost-cpu and mlflow-skinny are.
        return str(import_module(name).__version__)


def requirement_lines(given: str | Path | Sequence[str] | None) -> list[str]:
    """Return requirements given as MLflow takes them: a list, or the path of a file."""
    if not isinstance(given, str | Path):
        return list(given or ())
    if not Path(given).is_file():
        raise InputError(f"Requirements must be a list or the path of a file, got {str(given)!r}.")
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in Path(given).read_text("utf-8").splitlines())
    return [line for line in lines if line]


def requirements_of(folder: Path) -> list[str]:
    """Return a saved model's requirements, less those that point at files beside them."""
    file = folder / REQUIREMENTS_FILE
    lines = requirement_lines(file) if file.is_file() else []
    return [line for line in lines if not line.startswith(("-c", "-r"))]


def merged(*lists: Sequence[str]) -> list[str]:
    """Join lists of requirements. For one package, a later list overrides an earlier one."""
    by_name: dict[str, list[str]] = {}
    for lines in lists:
        by_name |= {name: [line for line in lines if _name(line) == name] for name in map(_name, lines)}
    # An environment rebuilt with our name would install whichever package an index has under it.
    by_name.pop(_OUR_NAME, None)
    return [line for lines in by_name.values() for line in lines]


def _name(requirement: str) -> str:
    found = re.match(r"\s*([A-Za-z0-9][\w.-]*)\s*(?:$|[\[<>=!~;@(])", requirement)
    return re.sub(r"[-_.]+", "-", found[1]).lower() if found else requirement


def write_environment(folder: Path, requirements: Sequence[str]) -> None:
    (folder / REQUIREMENTS_FILE).write_text("\n".join(requirements) + "\n", "utf-8")
    python = platform.python_version()
    conda = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": list(requirements)}],
    }
    virtual = {
        "python": python,
        "build_dependencies": ["pip", "setuptools", "wheel"],
        "dependencies": [f"-r {REQUIREMENTS_FILE}"],
    }
    (folder / CONDA_FILE).write_text(yaml.safe_dump(conda), "utf-8")
    (folder / PYTHON_FILE).write_text(yaml.safe_dump(virtual), "utf-8")
