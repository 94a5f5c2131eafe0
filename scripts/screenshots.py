"""Regenerate the README's pictures from a real run of the demo: ``python -m scripts.screenshots``.

It needs the test extra and Chromium, and writes to docs/images.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import mlflow
import pandas as pd
from matplotlib.dates import DateFormatter
from matplotlib.ticker import PercentFormatter

import mlflow_conformal as mc
from mlflow_conformal import names
from mlflow_conformal.flights import CORRECTED, STATIC
from mlflow_conformal.report import style
from tests.support.browser import browsing, chromium, follow, report_frame, visit
from tests.support.components import free_port
from tests.support.stores import wait_until_healthy

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
COMMAND = Path(sys.executable).with_name("mlflow-conformal")
VERSION_PAGE = f"#/models/{STATIC}/versions/1?workflowType=machine_learning"


@contextlib.contextmanager
def demo_ui() -> Iterator[str]:
    """Run the demo in a temporary folder, and give the address of its UI."""
    # No store or channel of the caller's may be touched.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    environment |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([COMMAND, "demo"], cwd=folder, env=environment, check=True)
        # The demo ends with a repair. Undoing it shows the first version's report with its alert firing.
        subprocess.run([COMMAND, "rollback", STATIC, "--to", "1"], cwd=folder, env=environment, check=True)
        with subprocess.Popen([COMMAND, "ui", "--port", str(port)], cwd=folder, env=environment) as ui:
            try:
                yield wait_until_healthy(f"http://127.0.0.1:{port}", ui)
            finally:
                ui.terminate()


def photograph(address: str) -> None:
    with browsing(1400, 1000) as browser:
        page = visit(browser, f"{address}/{VERSION_PAGE}")
        # MLflow opens its assistant's panel on a first visit.
        page.locator('[data-component-id="mlflow.assistant.chat_panel.close"]').click()
        page = follow(page, "Open the report")
        report_frame(page)
        # The temporary folder's name would be noise.
        page.get_by_text("Path: file:").evaluate("line => line.parentElement.style.visibility = 'hidden'")
        page.screenshot(path=IMAGES / "report.png")


def draw_correction(address: str) -> None:
    """Draw the corrected model's coverage by week, beside what calibration's threshold would have given."""
    mlflow.set_tracking_uri(address)
    days = mc.history(f"models:/{CORRECTED}/1").query("state != 'pending'").set_index("start")
    rows = days[names.ROWS_LABELLED]
    figure = style.new_figure(9, 3.4)
    axes = figure.subplots(gridspec_kw={"left": 0.06, "right": 0.96, "top": 0.9, "bottom": 0.09})
    axes.axhline(0.9, color=style.INK, linestyle="--", linewidth=1, label="Target")
    for metric, label, colour in (
        (names.COVERAGE, "With correction", style.BLUE),
        (names.ADAPT_FROZEN_COVERAGE, "Without", style.AMBER),
    ):
        weeks = pd.DataFrame({"covered": days[metric] * rows, "rows": rows, "days": 1}).resample("7D").sum()
        weeks = weeks[weeks.days == 7]
        axes.plot(weeks.covered / weeks.rows, "o-", color=colour, markersize=4, label=label)
    axes.set_title("Flights whose air time was inside its interval, by week of 2013", loc="left")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.xaxis.set_major_formatter(DateFormatter("%B"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False)
    figure.savefig(IMAGES / "coverage.png")


if __name__ == "__main__":
    if not chromium():
        sys.exit("Chromium is not installed (Debian: apt-get install chromium).")
    IMAGES.mkdir(exist_ok=True)
    with demo_ui() as served:
        photograph(served)
        draw_correction(served)
