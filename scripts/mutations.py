"""Break each vital line in a copy of the package, and check that a test notices.

Arguments choose the mutations whose names hold them, as in ``python scripts/mutations.py budget``.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
_TESTS_FAILED = 1


class Mutation(NamedTuple):
    what: str
    file: str
    sound: str
    broken: str
    tests: str


MUTATIONS = [
    Mutation(
        "the rank",
        "stats/conformal/quantile.py",
        "math.ceil((n + 1) * (1",
        "math.ceil(n * (1",
        "tests/stats/test_quantile.py",
    ),
    Mutation(
        "the <= of sets",
        "stats/conformal/scores.py",
        "penalty) <= thresholds",
        "penalty) < thresholds",
        "tests/model",
    ),
    Mutation(
        "the <= of intervals",
        "stats/conformal/scores.py",
        "truth <= forecast.upper",
        "truth < forecast.upper",
        "tests/model",
    ),
    Mutation(
        "the calm alarm's doubt",
        "stats/alarms/calm.py",
        "1 - chances[:, MOVED] < rule.doubt)",
        "1 - chances[:, MOVED] < 10 * rule.doubt)",
        "tests/stats/alarms/test_calm_alarm.py",
    ),
    Mutation(
        "the budget's limit",
        "stats/alarms/budget.py",
        "elif coverage < limit:",
        "elif coverage <= limit:",
        "tests/stats/alarms/test_budget.py",
    ),
    Mutation(
        "the revision of a window",
        "series/window_summary.py",
        "None if difference.new or difference.relabelled else",
        "None if difference.new else",
        "tests/series/test_pieces.py",
    ),
    Mutation(
        "the label that counts",
        "measure/label_join.py",
        'ranked.duplicated("key", keep="last")',
        'ranked.duplicated("key", keep="first")',
        "tests/ledger/test_pieces.py",
    ),
    Mutation(
        "the time in a label's key",
        "ledger/kept_labels.py",
        "if key.time is None:",
        "if True:",
        "tests/ledger/test_pieces.py",
    ),
    Mutation(
        "the merge of rows",
        "ledger/ledger_input.py",
        '_SAME_ROW = ("key", "time")',
        '_SAME_ROW = ("time",)',
        "tests/ledger/test_pieces.py",
    ),
    Mutation(
        "the merge of labels",
        "ledger/ledger_input.py",
        '_SAME_LABEL = ("key", "time", "label", "given")',
        '_SAME_LABEL = ("key", "time")',
        "tests/ledger/test_pieces.py",
    ),
    Mutation(
        "the window's commit",
        "store/commit_log.py",
        'f"commit.{number:09d}", name) != name:',
        'f"commit.{number:09d}", name) is None:',
        "tests/monitoring/test_commits.py",
    ),
    Mutation(
        "the gate's decision",
        "stats/metrics/margins.py",
        "if self.low >= limit",
        "if self.high >= limit",
        "tests/gating/test_gate_checks.py",
    ),
]


def is_noticed(mutation: Mutation) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        package = Path(
            shutil.copytree(ROOT / "monitor" / "mlflow_conformal", Path(folder, "mlflow_conformal"))
        )
        source = (package / mutation.file).read_text()
        if source.count(mutation.sound) != 1:
            sys.exit(f"{mutation.file} must hold {mutation.sound!r} once. Bring this script up to date.")
        (package / mutation.file).write_text(source.replace(mutation.sound, mutation.broken))
        command = [sys.executable, "-m", "pytest", "--exitfirst", "--quiet", mutation.tests]
        ended = subprocess.run(
            command, cwd=ROOT, env={**os.environ, "PYTHONPATH": folder}, capture_output=True
        )
    return ended.returncode == _TESTS_FAILED and b"FAILED " in ended.stdout


def main() -> int:
    missed, words = 0, sys.argv[1:] or [""]
    if not (chosen := [each for each in MUTATIONS if any(word in each.what for word in words)]):
        sys.exit(f"No mutation's name holds any of {words}.")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for mutation, noticed in zip(chosen, pool.map(is_noticed, chosen), strict=True):
            print(f"Breaking {mutation.what}: {'a test fails' if noticed else 'NO TEST FAILS'}", flush=True)
            missed += not noticed
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
