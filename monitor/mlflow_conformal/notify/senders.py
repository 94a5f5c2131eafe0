"""The channels: a signed webhook, Slack, PagerDuty and mail."""

import base64
import contextlib
import hmac
import html
import json
import logging
import re
import smtplib
import ssl
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from email.header import Header
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate
from typing import Any
from urllib.parse import quote, urlsplit

from mlflow_conformal.alerts import Notice
from mlflow_conformal.errors import InputError
from mlflow_conformal.notify.channel import (
    TIMED_OUT,
    Channel,
    Failure,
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
SMTP_HOST = "MLFLOW_CONFORMAL_SMTP_HOST"
SMTP_PORT = "MLFLOW_CONFORMAL_SMTP_PORT"
SMTP_SECURITY = "MLFLOW_CONFORMAL_SMTP_SECURITY"
SMTP_USER = "MLFLOW_CONFORMAL_SMTP_USER"
SMTP_PASSWORD = "MLFLOW_CONFORMAL_SMTP_PASSWORD"
SMTP_FROM = "MLFLOW_CONFORMAL_SMTP_FROM"

GREETING_SECONDS = 19.0
# A server may scan a mail for minutes before it accepts it, and giving up then would send it twice.
REPLY_SECONDS = 300.0
SUBJECT_SIZE = 200
PORTS = {"starttls": 587, "ssl": 465, "none": 25}

_ADDRESS = re.compile(r"[\w.!#$%&'*+/=^`{|}~-]+@[\w-]+(\.[\w-]+)*", re.ASCII)


def open_webhook(given: str) -> Channel:
    """``given`` is a URL, or ``env:NAME`` for the URL in that variable.

    Notices are signed by the Standard Webhooks scheme, so that receivers can use its libraries.
    """
    if given.startswith("env:"):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", setting := given.removeprefix("env:")):
            raise InputError("In a webhook, env: must be followed by a variable's name, as in env:ALERT_URL.")
        url, name = _checked_url(required_variable(setting, "the webhook's URL"), setting), given
    else:
        url = _checked_url(given.strip(), "webhook")
        name = f"at {_host_of(url)}"
    secret = _signing_secret()

    def attempt(notice: Notice) -> Failure | None:
        body, timestamp = json.dumps(notice.to_dict()), str(int(time.time()))
        headers = {"Idempotency-Key": notice.key, "Webhook-Id": notice.key, "Webhook-Timestamp": timestamp}
        if secret:
            headers["Webhook-Signature"] = signature(secret, notice.key, timestamp, body.encode())
        return _post(url, body, headers)

    return Channel(f"webhook-{_url_digest(url)}", f"webhook {name}", attempt)


def signature(secret: bytes, key: str, timestamp: str, body: bytes) -> str:
    code = hmac.digest(secret, f"{key}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(code).decode()}"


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


def open_slack() -> Channel:
    url = _checked_url(required_variable(SLACK_URL, "the URL of a Slack incoming webhook"), SLACK_URL)
    return Channel(f"slack-{_url_digest(url)}", "Slack", lambda notice: _post(url, _slack_message(notice)))


def _slack_message(notice: Notice) -> str:
    title, message = headline(notice), one_line(notice.alert.message)
    details = " · ".join(f"{label}: {value}" for label, value in facts(notice).items())
    blocks: list[dict[str, Any]] = [
        {"type": "header", "text": _plain(title, HEADER_SIZE)},
        {"type": "section", "text": _plain(message, TEXT_SIZE)},
    ]
    if link := _web_link(notice):
        target = html.escape(quote(link, safe="%/:?#[]@!$&'()*+,;="), quote=False)
        if len(markup := f"<{target}|Open in MLflow>") <= TEXT_SIZE:
            blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": markup, "verbatim": True}})
    blocks.append({"type": "context", "elements": [_plain(details, TEXT_SIZE)]})
    # "text" is what a phone's notification shows.
    text = _escaped(f"{title}. {message}", TEXT_SIZE)
    return json.dumps({"text": text, "mrkdwn": False, "unfurl_links": False, "blocks": blocks})


def _plain(text: str, size: int) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escaped(text, size), "emoji": False}


def _escaped(text: str, size: int) -> str:
    """Escape Slack's control characters, &, < and >. The text is cut first, so that no escape is split."""
    room = size
    while len(escaped := html.escape(fit_bytes(text, room), quote=False)) > size:
        room = room * 9 // 10
    return escaped


def open_pagerduty() -> Channel:
    """The Events API v2. One alert of ours is one alert there, from trigger to resolve."""
    key = required_variable(PAGERDUTY_KEY, "the key of an Events API v2 integration")
    url = _checked_url(variable(PAGERDUTY_URL) or PAGERDUTY_DEFAULT_URL, PAGERDUTY_URL)

    def attempt(notice: Notice) -> Failure | None:
        action = _trigger(notice) if notice.alert.state == "firing" else {"event_action": "resolve"}
        return _post(url, json.dumps({"routing_key": key, "dedup_key": notice.alert.id, **action}))

    return Channel(f"pagerduty-{digest(key)}", "PagerDuty", attempt, "critical")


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


def _url_digest(url: str) -> str:
    """The destination stays the same when its password changes, and a short password is not hashed."""
    return digest(urlsplit(url)._replace(netloc=_host_of(url)).geturl())


def _post(url: str, body: str, headers: Mapping[str, str] | None = None) -> Failure | None:
    import requests

    for logger in ("urllib3.connectionpool", "urllib3.connection"):
        logging.getLogger(logger).addFilter(_is_not_ours)
    was_posting = _is_posting.set(True)
    try:
        # Only the status and headers matter, so the reply's body is never read.
        with requests.post(
            url,
            data=body.encode(),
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


@dataclass(frozen=True)
class MailServer:
    host: str
    port: int
    security: str
    user: str = field(repr=False)
    password: str = field(repr=False)

    def submit(self, message: EmailMessage) -> Failure | None:
        """Make one attempt."""
        try:
            with contextlib.closing(self._connect()) as session:
                if self.security == "starttls":
                    session.starttls(context=ssl.create_default_context())
                if self.user:
                    session.login(self.user, self.password)
                if session.sock:
                    session.sock.settimeout(REPLY_SECONDS)
                session.send_message(message)
                # The message is accepted by now, so the goodbye is not waited for.
                with contextlib.suppress(OSError):
                    session.putcmd("QUIT")
        except OSError as error:
            return _judge_mail(error)
        return None

    def _connect(self) -> smtplib.SMTP:
        if self.security == "ssl":
            context = ssl.create_default_context()
            return smtplib.SMTP_SSL(self.host, self.port, timeout=GREETING_SECONDS, context=context)
        return smtplib.SMTP(self.host, self.port, timeout=GREETING_SECONDS)


def open_email(address: str) -> Channel:
    recipient, server = _checked_address(address.strip(), "email"), _mail_server()
    sender = _checked_address(required_variable(SMTP_FROM, "the address that alerts come from"), SMTP_FROM)
    key, domain = f"email-{digest(recipient.lower())}", sender.rpartition("@")[2]

    def attempt(notice: Notice) -> Failure | None:
        lines = [one_line(notice.alert.message), "", one_line(notice.url), ""]
        lines += [f"{label}: {value}" for label, value in facts(notice).items()]
        message = EmailMessage(SMTP.clone(cte_type="7bit", refold_source="none"))
        message.set_content("\n".join(lines))
        message["From"] = sender
        message["To"] = recipient
        message["Date"] = formatdate(usegmt=True)
        message["Auto-Submitted"] = "auto-generated"
        # Raw, or EmailMessage would decode a name shaped like =?...?=, and encode a long identifier.
        message.set_raw("Subject", _subject(notice))
        message.set_raw("Message-ID", f"<{digest(notice.key)}.{key}@{domain}>")
        message.set_raw("References", f"<{digest(notice.alert.id)}.{key}@{domain}>")
        return server.submit(message)

    return Channel(key, f"email {recipient}", attempt)


def _checked_address(address: str, setting: str) -> str:
    if not _ADDRESS.fullmatch(address):
        got = "a URL" if "://" in address else repr(address)
        raise InputError(f"{setting} must be one bare ASCII address, such as ml@example.com, got {got}.")
    return address


def _subject(notice: Notice) -> str:
    subject = fit_bytes(headline(notice), SUBJECT_SIZE)
    # Mail programs decode anything shaped like =?...?=, so such a name is itself sent encoded.
    charset = "us-ascii" if subject.isascii() and "=?" not in subject else "utf-8"
    return Header(subject, charset, header_name="Subject").encode()


def _mail_server() -> MailServer:
    host = required_variable(SMTP_HOST, "the mail server's host name")
    if any(mark in host for mark in "/@ ") or host.count(":") == 1:
        raise InputError(
            f"{SMTP_HOST} must be a bare host name, such as smtp.example.com. Put the port in {SMTP_PORT}."
        )
    text = variable(SMTP_PORT)
    port = int(text) if re.fullmatch("[0-9]{1,5}", text) else 0
    if text and not 0 < port < 2**16:
        raise InputError(f"{SMTP_PORT} must be a number from 1 to 65535, got {text!r}.")
    security = variable(SMTP_SECURITY).lower() or ("ssl" if port == 465 else "starttls")
    if security not in PORTS:
        raise InputError(f"{SMTP_SECURITY} must be starttls, ssl or none, got {security!r}.")
    return MailServer(host, port or PORTS[security], security, *_login(security))


def _login(security: str) -> tuple[str, str]:
    if not (variable(SMTP_USER) or variable(SMTP_PASSWORD)):
        return "", ""
    if security == "none":
        raise InputError(
            f"A password is never sent in the clear, and {SMTP_SECURITY} is none. "
            f"Set it to starttls or ssl, or unset {SMTP_USER} and {SMTP_PASSWORD}."
        )
    user = required_variable(SMTP_USER, "the user whose password is given")
    password = required_variable(SMTP_PASSWORD, "the mail user's password")
    if not (user + password).isascii():
        raise InputError(f"{SMTP_USER} and {SMTP_PASSWORD} must be ASCII. Use an app password.")
    return user, password


def _judge_mail(error: OSError) -> Failure:
    match error:
        case smtplib.SMTPAuthenticationError():
            return _refusal("the user and password", error.smtp_code)
        case smtplib.SMTPSenderRefused():
            return _refusal("the sender, or wants a login", error.smtp_code)
        case smtplib.SMTPRecipientsRefused():
            return _refusal("the recipient", next(iter(error.recipients.values()))[0])
        case smtplib.SMTPResponseException():
            return _refusal("the message", error.smtp_code)
        case smtplib.SMTPNotSupportedError():
            remedy = f"Check {SMTP_PORT} and {SMTP_SECURITY}"
            return Failure(f"the server does not offer STARTTLS or a login. {remedy}", temporary=False)
        case ssl.SSLCertVerificationError():
            remedy = "For a private authority, set SSL_CERT_FILE"
            return Failure(f"the server's certificate is not trusted. {remedy}", temporary=False)
        case ssl.SSLError():
            return Failure(f"TLS failed. Check {SMTP_SECURITY}", temporary=True)
    if isinstance(error, TimeoutError) or isinstance(error.__context__, TimeoutError):
        return TIMED_OUT
    return Failure("the connection failed", temporary=True)


def _refusal(what: str, code: int) -> Failure:
    """In SMTP it is 4xx that means try again, and 5xx that is final."""
    return Failure(f"the server refused {what} (SMTP {code})", temporary=code < 500)
