"""A channel, and what all kinds share: retries, secrets and the lines of a message."""

import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from mlflow_conformal import watchdog
from mlflow_conformal.alerts import Notice, Severity
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.text import one_line

TEST_PREFIX = "test-"
PAUSES = (0.5, 1.5)
# No attempt starts later than this, so that a delivery ends while its job still holds the lease.
RETRY_SECONDS = 19.0


class DeliveryError(JobError):
    """A notice was not accepted. The text holds no secret, so it may be printed and stored."""


@dataclass(frozen=True)
class Failure:
    """Why one attempt failed, in our own words: libraries and servers quote URLs and keys in theirs."""

    reason: str
    temporary: bool
    retry_after: float = 0.0
    cause: Exception | None = None


TIMED_OUT = Failure("it did not answer in time", temporary=True)


@dataclass(frozen=True)
class Channel:
    """One destination for notices, and how to make one ``attempt`` at it.

    ``key`` identifies it from one job to the next and is stored, and ``name`` is for people; neither holds a
    secret. The caller applies ``min_severity``; ``send`` does not.
    """

    key: str
    name: str
    attempt: Callable[[Notice], Failure | None] = field(repr=False)
    min_severity: Severity = "warning"

    def send(self, notice: Notice) -> None:
        """Deliver the notice, or raise DeliveryError when tries or time run out."""
        deadline, pauses, attempts = time.monotonic() + RETRY_SECONDS, iter(PAUSES), 1
        with watchdog.waiting_for(self.name):
            while failure := self._tried(notice):
                # Being told when to come back uses up no try, so workers that share a destination take turns.
                pause = max(failure.retry_after, PAUSES[0]) if failure.retry_after else next(pauses, None)
                if not failure.temporary or pause is None or time.monotonic() + pause >= deadline:
                    tries = f" in {attempts} attempts" if attempts > 1 else ""
                    message = f"Could not deliver to {self.name}{tries}: {failure.reason}."
                    raise DeliveryError(message) from failure.cause
                time.sleep(pause)
                attempts += 1

    def _tried(self, notice: Notice) -> Failure | None:
        try:
            return self.attempt(notice)
        except Exception as error:
            return Failure(f"sending raised {type(error).__name__}", temporary=False)


def kind_of(key: str) -> str:
    """Return the setting that opens the channel with this key, such as ``slack``."""
    return key.partition("-")[0]


def variable(name: str) -> str:
    """The value, or "" when unset. A secret pasted from a file often ends in a newline, which is dropped."""
    return os.environ.get(name, "").strip()


def required_variable(name: str, what: str) -> str:
    value = variable(name)
    if not value:
        raise InputError(f"{name} is unset or empty. Set this environment variable to {what}.")
    return value


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def headline(notice: Notice) -> str:
    """For example ``[CRITICAL] churn/3: coverage under (region=EU)``."""
    alert = notice.alert
    if alert.id.startswith(TEST_PREFIX):
        return "[TEST] mlflow-conformal"
    label = alert.severity if alert.state == "firing" else alert.state
    segment = f" ({'='.join(alert.segment)})" if alert.segment else ""
    model = notice.model.removeprefix("models:/")
    return one_line(f"[{label.upper()}] {model}: {alert.kind.replace('_', ' ')}{segment}")


def facts(notice: Notice) -> dict[str, str]:
    alert = notice.alert
    known = {
        "Model": notice.model,
        "Stream": notice.stream,
        "Since": alert.since,
        "Until": alert.until,
        "Alert": alert.id,
    }
    return {label: one_line(value) for label, value in known.items() if value}
