"""What every channel offers."""

import hashlib
from typing import Protocol

from mlflow_conformal.alerts import Notice, Severity
from mlflow_conformal.errors import JobError


class DeliveryError(JobError):
    """A notice was not accepted. The text holds no secret, so it may be printed and stored."""


class Channel(Protocol):
    """One destination for notices."""

    @property
    def key(self) -> str:
        """Identifies the destination from one job to the next, and is safe to store."""

    @property
    def name(self) -> str:
        """Names the destination for people, without any secret."""

    @property
    def min_severity(self) -> Severity:
        """The least severity that this destination wants. The caller applies it; ``send`` does not."""

    def send(self, notice: Notice) -> None:
        """Deliver the notice, or raise DeliveryError."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
