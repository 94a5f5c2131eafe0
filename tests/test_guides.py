"""The guides work word for word: each command exits as its comment says, and prints what the page shows."""

import re
import shlex
import shutil
from itertools import chain
from pathlib import Path

import pytest

from tests.support.components import real_data
from tests.support.monitored import command

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs" / "guides"
WALKS = [
    ["first-model", "alert-at-night"],
    ["keeping-coverage"],
    ["late-labels"],
    ["outputs-only"],
    ["precision"],
]
# tests/flavor/test_served_log.py runs this one, against a server.
WALKED_ELSEWHERE = ["served-model"]
# Installing is checked by scripts/compatibility.sh, and the server by tests/cli/test_demo.py.
NOT_RUN = ("python3 -m venv", "cp monitor/", "mlflow-conformal ui")


def run_commands(block, capsys):
    printed = ""
    for line in block.replace("\\\n", " ").splitlines():
        if not line.startswith(NOT_RUN):
            program, *arguments = shlex.split(line, comments=True)
            code, out, err = command(capsys, *arguments)
            expected = re.search(r"# exits (\d)", line)
            assert (program, code) == ("mlflow-conformal", int(expected[1]) if expected else 0), out + err
            printed += out
    return printed


@pytest.mark.slow
@pytest.mark.parametrize("walk", WALKS, ids="+".join)
def test_a_guide_does_what_it_says(walk, store, capsys):
    shutil.copy(ROOT / "monitor" / "mlflow_conformal" / "data" / "flights.parquet", ".")
    if walk == ["precision"]:
        shutil.copy(real_data("online_shoppers_intention.csv"), ".")
    text, printed = "".join((GUIDES / f"{name}.md").read_text(encoding="utf-8") for name in walk), ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(block, {})
        elif language == "sh":
            printed = run_commands(block, capsys)
        else:
            for excerpt in block.split("...\n"):
                is_shown = " ".join(excerpt.split()) in " ".join(printed.split())
                assert is_shown, f"The guide shows:\n{excerpt}\nThe command printed:\n{printed}"


def test_every_guide_is_walked():
    assert {page.stem for page in GUIDES.glob("*.md")} == {*WALKED_ELSEWHERE, *chain(*WALKS)}
