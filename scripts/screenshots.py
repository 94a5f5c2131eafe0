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

from tests.support.browser import browsing, chromium, coverage_picture, follow, report_frame, visit
from tests.support.components import free_port
from tests.support.stores import wait_until_healthy

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
COMMAND = Path(sys.executable).with_name("mlflow-conformal")
VERSION_PAGE = "#/models/flight-late/versions/1?workflowType=machine_learning"


@contextlib.contextmanager
def demo_ui() -> Iterator[str]:
    """Run the demo in a temporary folder, and give the address of its UI."""
    # No store or channel of the caller's may be touched.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    environment |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([COMMAND, "demo"], cwd=folder, env=environment, check=True)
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
        coverage_picture(page)
        page.mouse.move(0, 0)
        page.screenshot(path=IMAGES / "version.png")
        page = follow(page, "Open the report")
        report_frame(page)
        # The temporary folder's name would be noise.
        page.get_by_text("Path: file:").evaluate("line => line.parentElement.style.visibility = 'hidden'")
        page.screenshot(path=IMAGES / "report.png")


if __name__ == "__main__":
    if not chromium():
        sys.exit("Chromium is not installed (Debian: apt-get install chromium).")
    IMAGES.mkdir(exist_ok=True)
    with demo_ui() as served:
        photograph(served)
