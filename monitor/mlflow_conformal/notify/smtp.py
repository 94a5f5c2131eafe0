"""A mail server, and one attempt to hand it a message."""

import contextlib
import smtplib
import ssl
from dataclasses import dataclass, field
from email.message import Message

from mlflow_conformal.errors import InputError
from mlflow_conformal.notify import retries, variables
from mlflow_conformal.notify.retries import Failure

PORTS = {"starttls": 587, "ssl": 465, "none": 25}


@dataclass(frozen=True)
class MailServer:
    host: str
    port: int
    security: str
    user: str = field(repr=False)
    password: str = field(repr=False)

    def submit(self, message: Message) -> Failure | None:
        try:
            with contextlib.closing(self._connect()) as session:
                if self.security == "starttls":
                    session.starttls(context=ssl.create_default_context())
                if self.user:
                    session.login(self.user, self.password)
                session.send_message(message)
                # The message is accepted by now, so a failed goodbye must not send it again.
                with contextlib.suppress(OSError):
                    session.quit()
        except OSError as error:
            return _judge(error)
        return None

    def _connect(self) -> smtplib.SMTP:
        timeout = retries.SILENCE_SECONDS
        if self.security == "ssl":
            return smtplib.SMTP_SSL(
                self.host, self.port, timeout=timeout, context=ssl.create_default_context()
            )
        return smtplib.SMTP(self.host, self.port, timeout=timeout)


def open_mail_server() -> MailServer:
    host = variables.required(variables.SMTP_HOST, "the mail server's host name")
    if any(mark in host for mark in "/@ ") or host.count(":") == 1:
        raise InputError(
            f"{variables.SMTP_HOST} must be a bare host name, such as smtp.example.com. "
            f"Put the port in {variables.SMTP_PORT}."
        )
    port = _port()
    security = variables.optional(variables.SMTP_SECURITY).lower() or ("ssl" if port == 465 else "starttls")
    if security not in PORTS:
        raise InputError(f"{variables.SMTP_SECURITY} must be starttls, ssl or none, got {security!r}.")
    return MailServer(host, port or PORTS[security], security, *_login(security))


def _port() -> int | None:
    text = variables.optional(variables.SMTP_PORT)
    if text and not (text.isdecimal() and len(text) <= 5 and 0 < int(text) < 2**16):
        raise InputError(f"{variables.SMTP_PORT} must be a number from 1 to 65535, got {text!r}.")
    return int(text) if text else None


def _login(security: str) -> tuple[str, str]:
    if not (variables.optional(variables.SMTP_USER) or variables.optional(variables.SMTP_PASSWORD)):
        return "", ""
    if security == "none":
        raise InputError(
            f"A password is never sent in the clear, and {variables.SMTP_SECURITY} is none. "
            f"Set it to starttls or ssl, or unset {variables.SMTP_USER} and {variables.SMTP_PASSWORD}."
        )
    user = variables.required(variables.SMTP_USER, "the user whose password is given")
    password = variables.required(variables.SMTP_PASSWORD, "the mail user's password")
    if not (user + password).isascii():
        raise InputError(
            f"{variables.SMTP_USER} and {variables.SMTP_PASSWORD} must be ASCII. Use an app password."
        )
    return user, password


def _judge(error: OSError) -> Failure:
    match error:
        case smtplib.SMTPRecipientsRefused():
            ((code, _),) = error.recipients.values()
            return _refusal("the recipient", code)
        case smtplib.SMTPAuthenticationError():
            return _refusal("the user and password", error.smtp_code)
        case smtplib.SMTPSenderRefused():
            return _refusal("the sender, or wants a login", error.smtp_code)
        case smtplib.SMTPResponseException():
            return _refusal("the message", error.smtp_code)
        case smtplib.SMTPNotSupportedError():
            remedy = f"Check {variables.SMTP_PORT} and {variables.SMTP_SECURITY}"
            return Failure(f"the server does not offer STARTTLS or a login. {remedy}", temporary=False)
        case ssl.SSLCertVerificationError():
            remedy = "For a private authority, set SSL_CERT_FILE"
            return Failure(f"the server's certificate is not trusted. {remedy}", temporary=False)
        case ssl.SSLError():
            return Failure(f"TLS failed. Check {variables.SMTP_SECURITY}", temporary=True)
    if isinstance(error, TimeoutError) or isinstance(error.__context__, TimeoutError):
        return retries.TIMED_OUT
    return Failure("the connection failed", temporary=True)


def _refusal(what: str, code: int) -> Failure:
    """In SMTP it is 4xx that means try again, and 5xx that is final."""
    return Failure(f"the server refused {what} (SMTP {code})", temporary=code < 500)
