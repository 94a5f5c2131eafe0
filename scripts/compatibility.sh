#!/usr/bin/env bash
# Install the last commit as users do, into clean environments outside the checkout, and run it there.
# Needs uv (or UV) and Python 3.13 (or PYTHON_NEWEST). Arguments choose checks: newest, oldest, extras.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv=${UV:-uv}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset MLFLOW_TRACKING_URI MLFLOW_REGISTRY_URI VIRTUAL_ENV PYTHONPATH PYTHONDONTWRITEBYTECODE

find_python() {
    for python in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python; do
        if "$python" -c 'import sys; print(sys.executable)' 2>/dev/null; then return; fi
    done
    # uv fetches a Python that it is asked for by number.
    echo "$1"
}

# Usage: install_in NAME PYTHON REQUIREMENT [uv options]
install_in() {
    venv=$work/$1
    echo "== $1: $3"
    "$uv" venv --quiet --python "$2" "$venv"
    "$uv" pip install --quiet --python "$venv" "${@:3}"
    "$uv" pip freeze --quiet --python "$venv" | grep '==' >"$venv/frozen.txt"
    grep -E '^(mlflow|pandas|numpy|scikit-learn|evidently|pyspark)==' "$venv/frozen.txt" | xargs
}

# Before the tests' packages are added, so that a dependency which is not declared is missed.
run_demo() {
    mkdir "$venv/elsewhere"
    (cd "$venv/elsewhere" && "$venv/bin/mlflow-conformal" demo) | grep 'demo-air-time v3 now holds'
}

# Usage: run_tests [pytest options], on the versions that the environment has.
run_tests() {
    "$uv" pip install --quiet --python "$venv" --constraint "$venv/frozen.txt" "${wheel}[test]"
    (cd "$root" && CONFORMAL_REQUIRE_COMPONENTS='' CONFORMAL_TEST_DATA='' PATH="$venv/bin:$PATH" python -m pytest --quiet \
        --numprocesses auto --maxprocesses 4 --dist loadfile -p no:cacheprovider -W ignore "$@")
}

check_newest() {
    # MLflow is the one that the main run tests, or close to it. Python and pandas are what is new.
    install_in newest "$newest" "$wheel"
    run_demo
    run_tests -m quick tests
}

check_oldest() {
    python3 -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        <"$root/pyproject.toml" >"$work/direct.txt"
    install_in oldest "$oldest" "mlflow-conformal @ $url" --requirements "$work/direct.txt" --resolution lowest-direct
    run_demo
    # An old MLflow differs most, so the tests on a store run too.
    run_tests -m 'not slow' tests --ignore tests/guarantees --ignore tests/test_docs.py
}

check_extras() {
    # The main run has the extras at their tested versions. This has what a user would get today.
    install_in extras "$newest" "mlflow-conformal[drift,spark] @ $url"
    "$venv/bin/python" -c 'import evidently, pyspark.sql'
    run_tests --numprocesses 0 tests/diagnosis/test_drift.py
}

git clone --quiet "$root" "$work/clone"
"$uv" build --quiet --wheel --out-dir "$work/dist" "$work/clone"
wheel=$(echo "$work"/dist/*.whl)
url="git+file://$work/clone"
python3 - "$wheel" <<'PYTHON'
import sys, zipfile
files = zipfile.ZipFile(sys.argv[1]).namelist()
tops = {name.split("/")[0] for name in files if ".dist-info/" not in name}
assert tops == {"mlflow_conformal"}, f"The wheel must hold one package, got {tops}."
assert "mlflow_conformal/py.typed" in files, "The wheel must be marked as typed."
PYTHON

newest=${PYTHON_NEWEST:-$(find_python 3.13)}
oldest=$(find_python 3.11)
checks=(${*:-newest extras oldest})
for check in "${checks[@]}"; do
    declare -F "check_$check" >/dev/null || { echo "Unknown check $check. Choose from newest, oldest and extras." >&2; exit 2; }
done

# Side by side, since an install or a demo keeps only one core busy.
declare -A started
for check in "${checks[@]}"; do
    "check_$check" >"$work/$check.log" 2>&1 &
    started[$check]=$!
done
failed=0
for check in "${checks[@]}"; do
    wait "${started[$check]}" || { failed=1; echo "The check $check failed." >>"$work/$check.log"; }
    cat "$work/$check.log"
done
exit "$failed"
