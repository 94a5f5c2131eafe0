"""Repeat a delivery that may yet succeed, within a fixed time."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from mlflow_conformal.notify.channel import DeliveryError

TOTAL_SECONDS = 19.0
SILENCE_SECONDS = 6.0
PAUSES = (0.5, 1.5)
THREAD_NAME = "mlflow-conformal-delivery"


@dataclass(frozen=True)
class Failure:
    """Why one attempt failed, in our own words: libraries and servers quote URLs and keys in theirs."""

    reason: str
    temporary: bool
    retry_after: float = 0.0


TIMED_OUT = Failure("it did not answer in time", temporary=True)

Attempt = Callable[[], Failure | None]


def deliver(destination: str, attempt: Attempt) -> None:
    """Call ``attempt`` until it returns no failure. Raise DeliveryError when tries or time run out."""
    deadline = time.monotonic() + TOTAL_SECONDS
    attempts = 1
    while failure := _attempt_until(deadline, attempt):
        if not failure.temporary or attempts > len(PAUSES):
            raise _undelivered(destination, failure, attempts)
        pause = max(PAUSES[attempts - 1], failure.retry_after)
        if time.monotonic() + pause >= deadline:
            raise _undelivered(destination, failure, attempts)
        time.sleep(pause)
        attempts += 1


def _attempt_until(deadline: float, attempt: Attempt) -> Failure | None:
    """Socket time-outs bound neither a DNS look-up nor a reply that trickles in, so wait on a thread."""
    outcome: queue.SimpleQueue[Failure | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcome.put(attempt())
        except Exception as error:
            outcome.put(Failure(f"sending raised {type(error).__name__}", temporary=False))

    threading.Thread(target=run, name=THREAD_NAME, daemon=True).start()
    try:
        return outcome.get(timeout=max(deadline - time.monotonic(), 0.0))
    except queue.Empty:
        return TIMED_OUT


def _undelivered(destination: str, failure: Failure, attempts: int) -> DeliveryError:
    tries = f" in {attempts} attempts" if attempts > 1 else ""
    return DeliveryError(f"Could not deliver to {destination}{tries}: {failure.reason}.")
