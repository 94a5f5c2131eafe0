"""Settings and fixtures for every test. Nothing here leaves the machine."""

import os

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    SPARK_LOCAL_IP="127.0.0.1",
)
# Test workers share the cores, and idle OpenMP threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for inherited in [name for name in os.environ if name.startswith("MLFLOW_CONFORMAL_")]:
    del os.environ[inherited]
for inherited in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME"):
    os.environ.pop(inherited, None)

pytest_plugins = ["tests.support.components", "tests.support.stores"]
