"""A local Spark session. A test module asks for it with ``pytest_plugins = ["tests.support.spark"]``."""

import importlib.util
import os
import shutil
import sys

import pytest

from tests.support.components import unavailable


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    if importlib.util.find_spec("pyspark") is None:
        unavailable("pyspark is not installed (the spark extra)")
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        unavailable("Java is not installed (Debian: apt-get install default-jre-headless)")
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        # The quick compiler alone starts in half the time, and tests are too short to gain from the other.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        # One core, and two attempts at each task.
        session = SparkSession.builder.master("local[1,2]").config(map=settings).getOrCreate()
    yield session
    session.stop()
