#!/bin/sh
# Install this checkout, editable and at the tested versions, into a virtual environment.
# Usage: scripts/install.sh FOLDER EXTRAS. PYTHON and UV choose those programs.
set -eu
venv=$1
extras=$2
uv=${UV:-uv}

# The tested versions come first, since a newer Python may lack wheels for the pinned packages.
find_python() {
    for newest in 13 99; do
        for name in python3 python3.13 python3.12 python3.11 python; do
            if "$name" -c "import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, $newest))" 2>/dev/null; then
                echo "$name"
                return
            fi
        done
    done
    echo "Python 3.11 or newer was not found. Install it, or name it: make PYTHON=/path/to/python" >&2
    return 1
}

if [ ! -x "$venv/bin/python" ]; then
    python=${PYTHON:-$(find_python)}
    "$python" -m venv --without-pip "$venv"
fi

echo "Installing mlflow-conformal[$extras] into $venv"
set -- --quiet --constraint constraints.txt --editable ".[$extras]"

# Modules are compiled as they are first used, unless Python may not keep the result.
if "$uv" --version >/dev/null 2>&1; then
    "$uv" pip install ${PYTHONDONTWRITEBYTECODE:+--compile-bytecode} --python "$venv/bin/python" "$@" && exit
    # uv does not read pip's settings for mirrors and certificates.
    echo "uv failed, so trying pip." >&2
fi

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1 && ! "$venv/bin/python" -m ensurepip >/dev/null; then
    echo "This Python cannot set up pip. Install uv, or on Debian and Ubuntu the package python3-venv." >&2
    exit 1
fi
echo "With pip this takes a few minutes, once."
"$venv/bin/python" -m pip install --disable-pip-version-check --no-compile ${PYTHONDONTWRITEBYTECODE:+--compile} "$@"
