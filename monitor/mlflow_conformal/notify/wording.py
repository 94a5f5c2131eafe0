"""The lines that Slack, PagerDuty and email share."""

import re

from mlflow_conformal.alerts import Notice

TEST_PREFIX = "test-"

# Controls, line separators, lone surrogates, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]+")


def one_line(text: str) -> str:
    """Stop a name from starting a line, or a header, of its own."""
    return _UNPRINTABLE.sub(" ", text).strip()


def fit_bytes(text: str, size: int) -> str:
    """Fit text in ``size`` bytes of UTF-8. The middle goes, since an alert ends with what to do.

    >>> fit_bytes("coverage fell a long way, so recalibrate", 30)
    'coverage fell a lo...calibrate'
    """
    data = text.encode()
    if len(data) <= size:
        return text
    tail = (size - 3) // 3
    return f"{data[: size - 3 - tail].decode(errors='ignore')}...{data[-tail:].decode(errors='ignore')}"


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


def web_link(notice: Notice) -> str | None:
    """The run's address, when it is one that a browser opens."""
    return one_line(notice.url) if notice.url.startswith(("http://", "https://")) else None
