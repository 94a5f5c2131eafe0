"""What a saved model needs in order to run where this package is not installed."""

import ast
import platform
import re
import shutil
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import yaml

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import layout

CONDA_FILE, PYTHON_FILE, REQUIREMENTS_FILE = "conda.yaml", "python_env.yaml", "requirements.txt"

_PACKAGE = Path(__file__).parents[1]
_SERVING = "mlflow_conformal.flavor.serving"
_ALWAYS = ("mlflow", "numpy", "pandas", "pyarrow", "pydantic", "scikit-learn", "scipy", "threadpoolctl")
_OUR_NAME = "mlflow-conformal"


def bundle_code(folder: Path, code_paths: Sequence[str | Path]) -> None:
    """Copy the code that a served model runs, and the user's own, into ``folder``.

    MLflow puts the folder first on ``sys.path``. The copy has no ``__init__.py`` at its top, which makes it a
    namespace package: Python takes one only when no installed package has its name.
    """
    for source in serving_files():
        copy = folder / source.relative_to(_PACKAGE.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    entry = folder.joinpath(*layout.LOADER.split("."), "__init__.py")
    entry.write_text(f"from {_SERVING} import _load_pyfunc\n", "utf-8")
    for path in (Path(each).resolve() for each in code_paths):
        if not path.exists() or (folder / path.name).exists():
            raise InputError(f"code_paths must exist, each under a name of its own, got {str(path)!r}.")
        if path.is_dir():
            shutil.copytree(path, folder / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(path, folder)


@cache
def serving_files() -> frozenset[Path]:
    """Return the files that loading a model imports.

    An import inside a function is not followed. It is how a module marks what no served model runs.
    """
    found: set[Path] = set()
    waiting = [_SERVING]
    while waiting:
        package, *inside = waiting.pop().split(".")
        file = _PACKAGE.joinpath(*inside).with_suffix(".py")
        if package == _PACKAGE.name and file.is_file() and file not in found:
            found.add(file)
            for node in ast.parse(file.read_bytes()).body:
                if isinstance(node, ast.ImportFrom):
                    waiting += [str(node.module), *(f"{node.module}.{each.name}" for each in node.names)]
    return frozenset(found)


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
    return (
        [line for line in requirement_lines(file) if not line.startswith(("-c", "-r"))]
        if file.is_file()
        else []
    )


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
