"""Keep the small models that calibration fits out of a caller's autologged runs."""

import contextlib
import sys
from typing import Any


def without_autologging() -> Any:
    """Return a context in which MLflow logs no fit. MLflow is not imported for it."""
    if "mlflow" not in sys.modules:
        return contextlib.nullcontext()
    from mlflow.utils.autologging_utils import disable_autologging

    return disable_autologging()
