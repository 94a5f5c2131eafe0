"""What a saved model needs in order to run where this package is not installed."""

import platform
import re
import shutil
from collections.abc import Iterable, Sequence
from importlib import import_module, metadata
from pathlib import Path

import yaml

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.bundle import serving_code

CONDA_FILE, PYTHON_FILE, REQUIREMENTS_FILE = "conda.yaml", "python_env.yaml", "requirements.txt"

_ALWAYS = ("mlflow", "numpy", "pandas", "pyarrow", "pydantic", "scikit-learn", "scipy", "threadpoolctl")
_OUR_NAME = "mlflow-conformal"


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
