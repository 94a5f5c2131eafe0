"""The channels that are one POST of JSON: a webhook, Slack and PagerDuty. Their URLs are secrets."""

import base64
import hmac
import html
import json
import logging
import re
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlsplit

from mlflow_conformal.alerts import Notice, Severity
from mlflow_conformal.errors import InputError
from mlflow_conformal.notify.channel import (
    TIMED_OUT,
    Failure,
    deliver,
    digest,
    facts,
    headline,
    required_variable,
    variable,
)
from mlflow_conformal.text import fit_bytes, one_line

WEBHOOK_SECRET = "MLFLOW_CONFORMAL_WEBHOOK_SECRET"
SLACK_URL = "MLFLOW_CONFORMAL_SLACK_URL"
PAGERDUTY_KEY = "MLFLOW_CONFORMAL_PAGERDUTY_KEY"
PAGERDUTY_URL = "MLFLOW_CONFORMAL_PAGERDUTY_URL"
PAGERDUTY_DEFAULT_URL = "https://events.pagerduty.com/v2/enqueue"

SILENCE_SECONDS = 6.0
# The most that Slack takes, and then PagerDuty.
HEADER_SIZE, TEXT_SIZE = 150, 3000
SUMMARY_SIZE, FIELD_SIZE, DETAIL_SIZE = 1024, 255, 8000

_HEADERS = {"Content-Type": "application/json", "User-Agent": "mlflow-conformal"}
_is_posting = ContextVar("is_posting", default=False)


@dataclass(frozen=True)
class Webhook:
    """Signed by the Standard Webhooks scheme, so that receivers can use its libraries."""

    name: str
    min_severity: Severity
    url: str = field(repr=False)
    secret: bytes = field(repr=False)

    @property
    def key(self) -> str:
        return f"webhook-{digest(_without_login(self.url))}"

    def send(self, notice: Notice) -> None:
        body = json.dumps(notice.to_dict()).encode()
        deliver(self.name, lambda: _post(self.url, body, self._headers(notice.key, body)))

    def _headers(self, key: str, body: bytes) -> dict[str, str]:
        timestamp = str(int(time.time()))
        headers = {"Idempotency-Key": key, "Webhook-Id": key, "Webhook-Timestamp": timestamp}
        if self.secret:
            headers["Webhook-Signature"] = signature(self.secret, key, timestamp, body)
        return headers


def signature(secret: bytes, key: str, timestamp: str, body: bytes) -> str:
    code = hmac.digest(secret, f"{key}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(code).decode()}"


def open_webhook(value: str, min_severity: Severity) -> Webhook:
    """``value`` is a URL, or ``env:NAME`` for the URL in that variable."""
    if not value.startswith("env:"):
        url = _checked_url(value.strip(), "webhook")
        return Webhook(f"webhook at {_host_of(url)}", min_severity, url, _signing_secret())
    variable = value.removeprefix("env:")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
        raise InputError("In a webhook, env: must be followed by a variable's name, as in env:ALERT_URL.")
    url = _checked_url(required_variable(variable, "the webhook's URL"), variable)
    return Webhook(f"webhook {value}", min_severity, url, _signing_secret())


def _signing_secret() -> bytes:
    secret = variable(WEBHOOK_SECRET)
    if not secret.startswith("whsec_"):
        return secret.encode(errors="surrogateescape")
    encoded = secret.removeprefix("whsec_")
    try:
        decoded = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        decoded = b""
    if not decoded:
        raise InputError(f"{WEBHOOK_SECRET} starts with whsec_, so the rest must be base64. Copy it again.")
    return decoded


@dataclass(frozen=True)
class Slack:
    """An incoming webhook."""

    min_severity: Severity
    url: str = field(repr=False)
    name: str = "Slack"

    @property
    def key(self) -> str:
        return f"slack-{digest(_without_login(self.url))}"

    def send(self, notice: Notice) -> None:
        body = json.dumps(_slack_message(notice)).encode()
        deliver(self.name, lambda: _post(self.url, body))


def open_slack(min_severity: Severity) -> Slack:
    url = required_variable(SLACK_URL, "the URL of a Slack incoming webhook")
    return Slack(min_severity, _checked_url(url, SLACK_URL))


def _slack_message(notice: Notice) -> dict[str, Any]:
    title, message = headline(notice), one_line(notice.alert.message)
    details = " · ".join(f"{label}: {value}" for label, value in facts(notice).items())
    blocks = [
        {"type": "header", "text": _plain(title, HEADER_SIZE)},
        {"type": "section", "text": _plain(message, TEXT_SIZE)},
        *_link_blocks(notice),
        {"type": "context", "elements": [_plain(details, TEXT_SIZE)]},
    ]
    # "text" is what a phone's notification shows.
    text = _escaped(f"{title}. {message}", TEXT_SIZE)
    return {"text": text, "mrkdwn": False, "unfurl_links": False, "blocks": blocks}


def _link_blocks(notice: Notice) -> list[dict[str, Any]]:
    link = _web_link(notice)
    if not link:
        return []
    target = html.escape(quote(link, safe="%/:?#[]@!$&'()*+,;="), quote=False)
    text = f"<{target}|Open in MLflow>"
    block = {"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}}
    return [block] if len(text) <= TEXT_SIZE else []


def _plain(text: str, size: int) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escaped(text, size), "emoji": False}


def _escaped(text: str, size: int) -> str:
    """Escape Slack's control characters, &, < and >. The text is cut first, so that no escape is split."""
    room = size
    while len(escaped := html.escape(fit_bytes(text, room), quote=False)) > size:
        room = room * 9 // 10
    return escaped


@dataclass(frozen=True)
class PagerDuty:
    """The Events API v2. One alert of ours is one alert there, from trigger to resolve."""

    min_severity: Severity
    url: str = field(repr=False)
    routing_key: str = field(repr=False)
    name: str = "PagerDuty"

    @property
    def key(self) -> str:
        return f"pagerduty-{digest(self.routing_key)}"

    def send(self, notice: Notice) -> None:
        action = _trigger(notice) if notice.alert.state == "firing" else {"event_action": "resolve"}
        body = json.dumps({"routing_key": self.routing_key, "dedup_key": notice.alert.id, **action}).encode()
        deliver(self.name, lambda: _post(self.url, body))


def open_pagerduty(min_severity: Severity) -> PagerDuty:
    routing_key = required_variable(PAGERDUTY_KEY, "the key of an Events API v2 integration")
    url = variable(PAGERDUTY_URL) or PAGERDUTY_DEFAULT_URL
    return PagerDuty(min_severity, _checked_url(url, PAGERDUTY_URL), routing_key)


def _trigger(notice: Notice) -> dict[str, Any]:
    alert, link = notice.alert, _web_link(notice)
    message = one_line(alert.message)
    details = {"Message": message, **facts(notice)}
    return {
        "event_action": "trigger",
        "client": "mlflow-conformal",
        "links": [{"href": link, "text": "Open in MLflow"}] if link else [],
        "payload": {
            "summary": fit_bytes(message, SUMMARY_SIZE),
            "source": fit_bytes(one_line(notice.model), FIELD_SIZE),
            "severity": alert.severity,
            "class": alert.kind,
            "custom_details": {label: fit_bytes(value, DETAIL_SIZE) for label, value in details.items()},
        },
    }


def _web_link(notice: Notice) -> str | None:
    """The run's address, when it is one that a browser opens."""
    return one_line(notice.url) if notice.url.startswith(("http://", "https://")) else None


def _checked_url(url: str, setting: str) -> str:
    """Refuse what is not an HTTP address. The error names the setting and never the value."""
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or " " in url or not url.isprintable():
        raise InputError(
            f"{setting} must be a URL that starts with https:// or http:// and holds a host and no spaces. "
            "The value is not shown, since it may be a secret."
        )
    return url


def _host_of(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _without_login(url: str) -> str:
    """The destination stays the same when its password changes, and a short password is not hashed."""
    return urlsplit(url)._replace(netloc=_host_of(url)).geturl()


def _post(url: str, body: bytes, headers: Mapping[str, str] | None = None) -> Failure | None:
    import requests

    for logger in ("urllib3.connectionpool", "urllib3.connection"):
        logging.getLogger(logger).addFilter(_is_not_ours)
    was_posting = _is_posting.set(True)
    try:
        # Only the status and headers matter, so the reply's body is never read.
        with requests.post(
            url,
            data=body,
            headers={**_HEADERS, **(headers or {})},
            timeout=SILENCE_SECONDS,
            allow_redirects=False,
            stream=True,
        ) as reply:
            return _judge(reply.status_code, reply.headers.get("Retry-After", ""))
    except requests.Timeout:
        return TIMED_OUT
    except requests.exceptions.SSLError:
        return Failure("TLS failed. For a private authority, set REQUESTS_CA_BUNDLE", temporary=True)
    except requests.exceptions.ProxyError:
        return Failure("the proxy could not reach it", temporary=True)
    except requests.ConnectionError:
        return Failure("the connection failed", temporary=True)
    finally:
        _is_posting.reset(was_posting)


def _is_not_ours(record: logging.LogRecord) -> bool:
    """urllib3 logs the path of each request, which here is a secret."""
    return not _is_posting.get()


def _judge(status: int, retry_after: str) -> Failure | None:
    if 200 <= status < 300:
        return None
    answer = f"it answered HTTP {status}"
    if status in (408, 429) or status >= 500:
        wait = _seconds_to_wait(retry_after)
        asked = f" and asked for a wait of {wait:,.0f} s" if wait else ""
        return Failure(answer + asked, temporary=True, retry_after=wait)
    if 300 <= status < 400:
        return Failure(f"{answer}, and redirects are not followed. Give the final URL", temporary=False)
    return Failure(f"{answer}. Check that its URL and key are right and still in use", temporary=False)


def _seconds_to_wait(retry_after: str) -> float:
    """Retry-After holds a number of seconds or a date. Anything else asks for nothing."""
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    try:
        return Retry().parse_retry_after(retry_after)
    except (InvalidHeader, ValueError, OverflowError):
        return 0.0
