"""A message that proves a channel works."""

import contextlib
import uuid
from dataclasses import replace
from datetime import UTC, datetime

from mlflow_conformal.alerts import Alert, Notice
from mlflow_conformal.notify.channel import Channel, DeliveryError
from mlflow_conformal.notify.pagerduty import PagerDuty
from mlflow_conformal.notify.wording import TEST_PREFIX

MESSAGE = "This is a test of mlflow-conformal's alerts. No model is in trouble, and there is nothing to do."


def send_test(channel: Channel) -> None:
    """Send a notice that is plainly a test. At PagerDuty, resolve it too."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    # A fresh id, or a receiver that drops repeats would drop the second test.
    alert = Alert(
        TEST_PREFIX + uuid.uuid4().hex[:12], "coverage_under", channel.min_severity, "firing", MESSAGE, now
    )
    notice = Notice(alert, model="test", stream="test", url="")
    if not isinstance(channel, PagerDuty):
        channel.send(notice)
        return
    resolved = replace(notice, alert=replace(alert, state="resolved", until=now))
    try:
        channel.send(notice)
    except DeliveryError:
        # A trigger whose reply was lost may have opened an incident all the same.
        with contextlib.suppress(DeliveryError):
            channel.send(resolved)
        raise
    try:
        channel.send(resolved)
    except DeliveryError as error:
        raise DeliveryError(f"{error} The test incident is open: resolve it in PagerDuty.") from None
