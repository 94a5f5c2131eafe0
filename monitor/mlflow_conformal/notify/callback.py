"""The caller's own function as a channel."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from mlflow_conformal.alerts import Notice, Severity
from mlflow_conformal.errors import InputError
from mlflow_conformal.notify.channel import DeliveryError


@dataclass(frozen=True)
class Callback:
    """Called once for each notice: only its author knows whether a second call is safe."""

    name: str
    min_severity: Severity
    function: Callable[[Notice], object] = field(repr=False)

    @property
    def key(self) -> str:
        # A series has one such channel. Renaming the function must not announce its alerts again.
        return "on_alert"

    def send(self, notice: Notice) -> None:
        try:
            result = self.function(notice)
            if inspect.iscoroutine(result):
                # This thread may be running an event loop already, as a notebook's does.
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(asyncio.run, result).result()
        except Exception as error:
            # The error's own text may quote a secret, and ours is stored.
            raise DeliveryError(
                f"Could not deliver to {self.name}: it raised {type(error).__name__}."
            ) from error


def open_callback(function: Callable[[Notice], object], min_severity: Severity) -> Callback:
    if not callable(function):
        raise InputError(f"on_alert must be a function of one notice, got a {type(function).__name__}.")
    named = function.func if isinstance(function, functools.partial) else function
    return Callback(f"on_alert {getattr(named, '__name__', type(named).__name__)}", min_severity, function)
