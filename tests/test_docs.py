"""The docs' examples give the output that they show, and their links lead somewhere."""

import contextlib
import io
import re
import runpy
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import mlflow_conformal as mc
from mlflow_conformal.notify import open_channels
from tests.support.monitored import FEATURES, command, register, rows
from tests.support.notices import notice
from tests.support.receiver import receiving

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def run_python(page, namespace):
    """Run a page's examples. What one prints must be the text block that follows it."""
    examples = re.findall(
        r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", page.read_text(encoding="utf-8"), re.S | re.M
    )
    assert examples
    for code, shown in examples:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page.name, "exec"), namespace)
        assert printed.getvalue() == shown, f"{page.name} must show the output of:\n{code}"


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.name != "channels.md"],
    ids=lambda page: page.name,
)
def test_a_pages_python_does_what_the_page_says(page, store):
    assert re.search(r"^\s*(assert |print\()", "".join(blocks(page, "python")), re.MULTILINE)
    run_python(page, {"__name__": "example"})


def test_the_channels_page_accepts_our_signature_and_no_other(monkeypatch):
    monkeypatch.setenv("MLFLOW_CONFORMAL_WEBHOOK_SECRET", "plain words")
    run_python(ROOT / "docs" / "channels.md", page := {})
    with receiving() as receiver:
        open_channels(webhook=[receiver.url])[0].send(notice())
    (sent,) = receiver.requests
    assert page["is_authentic"](b"plain words", sent.headers, sent.body)
    assert not page["is_authentic"](b"other words", sent.headers, sent.body)
    assert not page["is_authentic"](b"plain words", sent.headers, sent.body + b" ")


def test_the_reference_names_all_that_is_exported():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in mc.__all__ if not re.search(rf"`(mc\.)?{name}\b", reference)] == []


@pytest.mark.quick
def test_the_readme_goes_from_a_model_to_an_alert_a_refresh_and_a_rollback(store, capsys):
    fit, held = rows(10, task="binary", seed=1), rows(20, task="binary", seed=2)
    model = LogisticRegression().fit(fit[FEATURES], fit["y"])
    run_python(ROOT / "README.md", {"model": model, "X_cal": held[FEATURES], "y_cal": held["y"]})
    rows(20, task="binary", seed=3).to_csv("holdout.csv")
    for seed, name in enumerate(["fresh", "recent", "other_recent"], 4):
        rows(20, task="binary", noise=2, seed=seed).to_csv(f"{name}.csv")
    lines = [line for block in blocks(ROOT / "README.md", "sh") for line in block.splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("mlflow-conformal ")
    ]
    assert [command(capsys, *arguments)[0] for arguments in commands] == [0, 3, 3, 0, 0, 0]


def test_the_scheduling_pages_file_is_valid(tmp_path):
    from mlflow_conformal.monitoring.schedule import load_monitors

    (tmp_path / "monitors.yaml").write_text(blocks(ROOT / "docs" / "scheduling.md", "yaml")[0])
    assert [entry.options.windows.time for entry in load_monitors(tmp_path / "monitors.yaml")] == [
        "served_at"
    ] * 2


@pytest.mark.quick
def test_the_monitor_script_exits_3_and_announces_an_alert(store, monkeypatch, capsys):
    pd.concat([rows(2), rows(2, first=2, noise=2)]).to_csv("fresh.csv")
    monkeypatch.setattr(sys, "argv", ["monitor.py", register(), "fresh.csv", "ts"])
    with pytest.raises(SystemExit, match="3"):
        runpy.run_path(str(ROOT / "jobs" / "monitor.py"), run_name="__main__")
    assert "firing: m v1: coverage is" in capsys.readouterr().out


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES, *GUIDES], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    assert links
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
