"""Settings and fixtures for every test. Nothing here leaves the machine."""

import gc
import logging
import os

import pytest

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    SPARK_LOCAL_IP="127.0.0.1",
)
# Test workers share the cores, and idle OpenMP threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for inherited in [name for name in os.environ if name.startswith(("MLFLOW_CONFORMAL_", "DATABRICKS_"))]:
    del os.environ[inherited]
for inherited in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME"):
    os.environ.pop(inherited, None)

# Importing it changes the whole process.
collect_ignore = ["monitor/mlflow_conformal/cli/worker_start.py"]
pytest_plugins = ["tests.support.components", "tests.support.stores"]

# Every store is made from one of these.
_STORES = {"empty_database", "postgres_server", "any_store", "store_uri"}
# What `make test` does without. `server` is the one over PostgreSQL.
_HEAVY = {"postgres_server", "postgres", "server", "mariadb_server", "mariadb", "mariadb_store", "spark"}


def _needs(item):
    """Return a test's fixtures, with those that a parameter names for ``request.getfixturevalue``."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return {*item.fixturenames, *(each for each in values if isinstance(each, str))}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    store_files = {item.path for item in items if _STORES.intersection(item.fixturenames)}
    # Longest first, so that no worker is left to finish one alone.
    items.sort(key=lambda item: (item.path not in slow_files, item.path not in store_files))
    for item in items:
        folder, slow = item.path.parent.name, item.get_closest_marker("slow")
        has_store, sample = _STORES.intersection(item.fixturenames), item.get_closest_marker("sample")
        if folder == "guarantees" or _needs(item) & _HEAVY or (slow and not sample):
            item.add_marker("heavy")
            # Tracing doubles a test's time, and these reach few lines that the others do not.
            item.add_marker("no_cover")
        if not (slow or folder == "guarantees" or has_store):
            item.add_marker("quick")


def pytest_collection_finish():
    # Collecting garbage among all the imported modules, over and over, took a seventh of the time.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup():
    # MLflow 3.0's migrations leave a handler on the stderr of whichever test ran them.
    for handler in logging.root.handlers[:]:
        if getattr(getattr(handler, "stream", None), "closed", False):
            logging.root.removeHandler(handler)
