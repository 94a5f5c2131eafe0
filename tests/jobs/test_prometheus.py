"""The metrics and the shipped rules, in a real Prometheus."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

import mlflow_conformal as mc
from tests.support.components import free_port, unavailable
from tests.support.crashing import lightened
from tests.support.fleet import days_ago, lineage
from tests.support.monitored import command, conformal, register, rows
from tests.support.waiting import eventually

JOBS = Path(__file__).parents[2] / "jobs"
RULES = JOBS / "prometheus-rules.yml"
STREAM = 'Zürich "A"\\'


def promtool(*arguments, given=None):
    if not shutil.which("promtool"):
        unavailable("Prometheus is not installed (Debian: apt-get install prometheus)")
    done = subprocess.run(["promtool", *arguments], input=given, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def scraping(folder, *files):
    """Serve some files, have a Prometheus scrape each as a job, and give a function that queries it."""
    files_server = ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)
    )
    threading.Thread(target=files_server.serve_forever, daemon=True).start()
    target, address = [{"targets": [f"127.0.0.1:{files_server.server_port}"]}], f"127.0.0.1:{free_port()}"
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": each, "metrics_path": f"/{each}.txt", "static_configs": target} for each in files
        ],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    flags = [f"--web.listen-address={address}", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def query(expression):
        with contextlib.suppress(requests.RequestException):
            return requests.get(f"http://{address}/api/v1/query", {"query": expression}, timeout=20).json()[
                "data"
            ]["result"]
        return []

    with subprocess.Popen(["prometheus", *flags, "--log.level=error"], cwd=folder) as process:
        try:
            yield query
        finally:
            process.kill()
            files_server.shutdown()
            files_server.server_close()


@pytest.mark.slow
def test_prometheus_scrapes_the_fleet_and_the_rules_fire(store, tmp_path, capsys):
    promtool("check", "rules", RULES)
    with lightened():
        lineage(name="healthy").monitor("/1")
        lineage(name="alerting").monitor("/1", noise=3, stream=STREAM)
        lineage(name="silenced").monitor("/1", noise=3)
        mc.silence("silenced", until="1d", reason="Known")
        with days_ago(3):
            lineage(name="stopped").monitor("/1")
        replaced = lineage(2, name="replaced")
        for version, noise in ((1, 3), (2, 0.95)):
            replaced.move_by_hand(version)
            replaced.monitor(noise=noise)
    now = datetime.now(UTC)
    code, fresh, _ = command(capsys, "status", "--prometheus", "--as-of", now.isoformat())
    _, stale, _ = command(
        capsys, "status", "healthy", "--prometheus", "--as-of", (now - timedelta(hours=1)).isoformat()
    )
    monitors = json.loads(command(capsys, "status", "--json", "--as-of", now.isoformat())[1])["monitors"]
    assert code == 0
    promtool("check", "metrics", given=fresh)
    samples = [sample for family in text_string_to_metric_families(fresh) for sample in family.samples]
    # The textfile collector and the Pushgateway refuse a time, and the latter sets these labels.
    assert not [each for each in samples if each.timestamp or {"job", "instance"} & set(each.labels)]
    for name, text in (("fresh", fresh), ("stale", stale)):
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8")

    with scraping(tmp_path, "fresh", "stale") as query:
        eventually(
            lambda: len({each["metric"].get("job") for each in query('ALERTS{alertstate="firing"}')}) == 2
        )
        eventually(lambda: len(query('ALERTS{alertstate="firing"}')) >= 3)
        firing = [each["metric"] for each in query('ALERTS{alertstate="firing"}')]
        scraped = query('{job="fresh", __name__=~"conformal_.*", model!="", status="", kind=""}')
    assert sorted(
        (each["alertname"], each["job"], each.get("model"), each["severity"]) for each in firing
    ) == [
        ("ConformalAlert", "fresh", "alerting", "critical"),
        ("ConformalMonitorStopped", "fresh", "stopped", "warning"),
        ("ConformalStatusStale", "stale", None, "warning"),
    ]
    keys = ("__name__", "model", "version", "stream")
    found = {tuple(map(each["metric"].get, keys)): float(each["value"][1]) for each in scraped}
    assert found == {
        (f"conformal_{figure}", each["name"], each["version"], each["stream"]): value
        for each in monitors
        for figure, value in each["figures"].items()
        if value is not None and each["status"] != "replaced"
    }
    assert found["conformal_coverage", "alerting", "1", STREAM] < 0.6
    assert found["conformal_last_job_age_seconds", "stopped", "1", "default"] == pytest.approx(
        3 * 86_400, abs=900
    )


def test_the_rules_that_wait_fire_only_after_their_time(tmp_path):
    def case(name, series, quiet_at, firing_at):
        query = f'count(ALERTS{{alertname="{name}", alertstate="firing"}})'
        checks = [(quiet_at, []), (firing_at, [{"labels": "{}", "value": 1}])]
        return {
            "interval": "1m",
            "input_series": [{"series": series, "values": "1+0x3000"}],
            "promql_expr_test": [
                {"expr": query, "eval_time": at, "exp_samples": wanted} for at, wanted in checks
            ],
        }

    tests = [
        case("ConformalStatusAbsent", "up", "20m", "31m"),
        case("ConformalServedUnmonitored", 'conformal_status{status="unmonitored"}', "25h", "49h"),
    ]
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    promtool("test", "rules", tmp_path / "tests.yml")


def test_a_classifier_has_a_brier_score(store, capsys):
    result = mc.monitor(register(conformal("binary")), rows(1, task="binary"), time="ts")
    samples = {
        each.name: each.samples
        for each in text_string_to_metric_families(command(capsys, "status", "--prometheus")[1])
    }
    assert samples["conformal_brier_score"][0].value == result.windows[0].metrics["calibration/brier"]


@pytest.mark.parametrize(("code", "kept"), [(0, "new\n"), (4, "new\n"), (1, "old\n")])
def test_the_export_recipe_replaces_the_file_only_with_whole_output(tmp_path, code, kept):
    (program := tmp_path / "mlflow-conformal").write_text(f"#!/bin/sh\necho new\nexit {code}\n")
    program.chmod(0o755)
    (folder := tmp_path / "text files").mkdir()
    (folder / "conformal.prom").write_text("old\n")
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run([JOBS / "prometheus-export.sh", folder / "conformal.prom"], env=environment)
    assert (done.returncode, [each.read_text() for each in folder.iterdir()]) == (code, [kept])
