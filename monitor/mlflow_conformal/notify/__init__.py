"""Messages out: from the user's settings to channels, with the caller's own function, and a test of each."""

import asyncio
import contextlib
import functools
import inspect
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime

from mlflow_conformal.alerts import SEVERITIES, Alert, Notice, Severity
from mlflow_conformal.errors import InputError
from mlflow_conformal.notify import senders
from mlflow_conformal.notify.channel import TEST_PREFIX, Channel, DeliveryError, Failure, kind_of, variable

_HOW_TO_GIVE = {
    "webhook": "a webhook. Give the same --webhook as its jobs.",
    "slack": f"Slack. Set {senders.SLACK_URL} as for its jobs.",
    "pagerduty": f"PagerDuty. Set {senders.PAGERDUTY_KEY} as for its jobs.",
    "email": "an email address. Give the same --email as its jobs.",
    "on_alert": "an on_alert function. Call retire in Python with that function.",
}
__all__ = ["Channel", "DeliveryError", "open_channels", "send_test"]


def open_channels(
    *,
    webhook: Sequence[str] = (),
    slack: bool = False,
    pagerduty: bool = False,
    email: Sequence[str] = (),
    on_alert: Callable[[Notice], object] | None = None,
    min_severity: Mapping[str, str] | None = None,
) -> list[Channel]:
    """Check the settings and read the secrets; nothing is sent. A repeated destination counts once."""
    least = _severities(min_severity or {})
    channels = [
        *map(senders.open_webhook, webhook),
        *([senders.open_slack()] if slack else []),
        *([senders.open_pagerduty()] if pagerduty else []),
        *map(senders.open_email, email),
        *([] if on_alert is None else [_open_callback(on_alert)]),
    ]
    distinct = {channel.key: channel for channel in channels}
    return [replace(x, min_severity=least.get(kind_of(key), x.min_severity)) for key, x in distinct.items()]


def from_environment(keys: Collection[str]) -> list[Channel]:
    """Open those of the channels with these keys that the environment alone can name."""
    kinds = set(map(kind_of, keys))
    found = open_channels(
        slack="slack" in kinds and bool(variable(senders.SLACK_URL)),
        pagerduty="pagerduty" in kinds and bool(variable(senders.PAGERDUTY_KEY)),
    )
    return [each for each in found if each.key in keys]


def how_to_give(key: str) -> str:
    """Name a channel of which only the key is known, and say how to open it."""
    return _HOW_TO_GIVE[kind_of(key)]


def _severities(chosen: Mapping[str, str]) -> dict[str, Severity]:
    least: dict[str, Severity] = {}
    for kind, severity in chosen.items():
        if kind not in _HOW_TO_GIVE:
            raise InputError(f"min_severity is set by channel ({', '.join(_HOW_TO_GIVE)}), got {kind!r}.")
        if severity not in SEVERITIES:
            raise InputError(f"min_severity of {kind} must be warning or critical, got {severity!r}.")
        least[kind] = severity
    return least


def _open_callback(function: Callable[[Notice], object]) -> Channel:
    """It is called once for each notice: only its author knows whether a second call is safe."""
    if not callable(function):
        raise InputError(f"on_alert must be a function of one notice, got a {type(function).__name__}.")

    def attempt(notice: Notice) -> Failure | None:
        try:
            if inspect.iscoroutine(result := function(notice)):
                # This thread may be running an event loop already, as a notebook's does.
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(asyncio.run, result).result()
        except Exception as error:
            # The error's own text may quote a secret, and ours is stored.
            return Failure(f"it raised {type(error).__name__}", temporary=False, cause=error)
        return None

    named = function.func if isinstance(function, functools.partial) else function
    # A series has one such channel. Renaming the function must not announce its alerts again.
    return Channel("on_alert", f"on_alert {getattr(named, '__name__', type(named).__name__)}", attempt)


def send_test(channel: Channel) -> None:
    """Send a notice that is plainly a test. At PagerDuty, resolve it too."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    text = "This is a test of mlflow-conformal's alerts. No model is in trouble, and there is nothing to do."
    # A fresh id, or a receiver that drops repeats would drop the second test.
    fresh = TEST_PREFIX + uuid.uuid4().hex[:12]
    alert = Alert(fresh, "coverage_under", channel.min_severity, "firing", text, now)
    notice = Notice(alert, model="test", stream="test", url="")
    if kind_of(channel.key) != "pagerduty":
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
