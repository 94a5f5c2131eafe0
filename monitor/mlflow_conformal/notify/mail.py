"""Email. Each address is a channel of its own, so a retry for one never repeats the mail to another."""

import contextlib
import re
import smtplib
import ssl
from dataclasses import dataclass, field
from email.header import Header
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate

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
            return _judge(error)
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


def _judge(error: OSError) -> Failure:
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
