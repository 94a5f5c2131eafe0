"""Measure this package beside its peers, and print the tables of docs/measurements.md.

python -m tests.benchmarks [ROW ...] [--scale 0.1]
"""

import argparse
import contextlib
import os
import platform
import re
import sys
import tempfile
import time
import warnings
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

os.environ.update(
    DO_NOT_TRACK="1",
    MLFLOW_DISABLE_AGENT_HINT="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_LOGGING_LEVEL="ERROR",
    MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true",
    SPARK_LOCAL_IP="127.0.0.1",
)
# Without bytecode a checkout is compiled anew by every process, which an installed package is not.
for inherited in ("MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME", "PYTHONDONTWRITEBYTECODE", "SPARK_REMOTE"):
    os.environ.pop(inherited, None)

from tests.benchmarks.measuring import Rate  # noqa: E402
from tests.benchmarks.workload import Workload  # noqa: E402

# Each has ROWS, which maps a name to a function that takes the Workload and yields rows of the table.
# The first paragraph of its docstring is printed as its method.
MODULES = (
    "predicting",
    "overhead",
    "reading",
    "monitoring",
    "many_monitors",
    "volume",
    "widths",
)
ROWS = {name: row for each in MODULES for name, row in import_module(f"tests.benchmarks.{each}").ROWS.items()}
LIBRARIES = ("numpy", "pandas", "pyarrow", "xgboost", "mlflow", "mapie", "crepes", "evidently", "pyspark")


def _machine():
    cpu = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu.read_text()) if cpu.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"Measured on {os.cpu_count()} {model[1] if model else platform.machine()} cores "
        f"and {memory:.0f} GB, under {platform.system()} and Python {platform.python_version()}, with\n"
        f"{', '.join(f'{name} {version(name)}' for name in LIBRARIES)}."
    )


def _method(measure):
    return " ".join((measure.__doc__ or "").split("\n\n")[0].split())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"Default: all of {', '.join(ROWS)}.")
    parser.add_argument("--scale", type=float, default=1.0, help="Shrink the data.")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"No row is named {unknown[0]!r}. Choose from {', '.join(ROWS)}.")
    warnings.simplefilter("ignore")
    names, rates, start = arguments.rows or ROWS, [], time.perf_counter()
    print(_machine(), end="\n\n")
    print("| Work | Ours | Beside | Ratio |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="conformal-bench-") as folder, contextlib.chdir(folder):
        workload = Workload(Path(folder), arguments.scale)
        for name in names:
            for row in ROWS[name](workload):
                print(row, flush=True)
                rates += [row] if isinstance(row, Rate) else []
    if rates:
        print("\n| A billion rows | Core-hours | Minutes on 64 cores |")
        print("|---|---|---|", *(each.for_a_billion() for each in rates), sep="\n")
    print("\n| Name | What is measured |\n|---|---|")
    print(*(f"| `{name}` | {_method(ROWS[name])} |" for name in names), sep="\n")
    print(f"\nTook {time.perf_counter() - start:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
