"""One HTTP POST to a URL that is treated as a secret."""

import logging
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from urllib.parse import urlsplit

from mlflow_conformal.errors import InputError
from mlflow_conformal.notify import retries
from mlflow_conformal.notify.retries import Failure

_HEADERS = {"Content-Type": "application/json", "User-Agent": "mlflow-conformal"}


def checked_url(url: str, setting: str) -> str:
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


def host_of(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def without_login(url: str) -> str:
    """The destination stays the same when its password changes, and a short password is not hashed."""
    return urlsplit(url)._replace(netloc=host_of(url)).geturl()


def post_json(url: str, body: bytes, headers: Mapping[str, str] | None = None) -> Failure | None:
    import requests

    for logger in ("urllib3.connectionpool", "urllib3.connection"):
        logging.getLogger(logger).addFilter(_is_not_ours)
    try:
        # Only the status and headers matter, so the reply's body is never read.
        with requests.post(
            url,
            data=body,
            headers={**_HEADERS, **(headers or {})},
            timeout=retries.SILENCE_SECONDS,
            allow_redirects=False,
            stream=True,
        ) as reply:
            return _judge(reply.status_code, reply.headers.get("Retry-After", ""))
    except requests.Timeout:
        return retries.TIMED_OUT
    except requests.exceptions.SSLError:
        return Failure("TLS failed. For a private authority, set REQUESTS_CA_BUNDLE", temporary=True)
    except requests.exceptions.ProxyError:
        return Failure("the proxy could not reach it", temporary=True)
    except requests.ConnectionError:
        return Failure("the connection failed", temporary=True)


def _is_not_ours(record: logging.LogRecord) -> bool:
    """urllib3 logs the path of each request, which here is a secret."""
    return record.threadName != retries.THREAD_NAME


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
    try:
        date = parsedate_tz(retry_after)
        wait = mktime_tz(date) - time.time() if date else float(retry_after)
    except (ValueError, OverflowError):
        return 0.0
    return wait if wait > 0 else 0.0
