"""Email. Each address is a channel of its own, so a retry for one never repeats the mail to another."""

import re
from dataclasses import dataclass
from email.header import Header
from email.message import Message
from email.mime.text import MIMEText
from email.utils import formatdate

from mlflow_conformal.alerts import Notice, Severity
from mlflow_conformal.errors import InputError
from mlflow_conformal.notify import variables
from mlflow_conformal.notify.channel import digest
from mlflow_conformal.notify.retries import deliver
from mlflow_conformal.notify.smtp import MailServer, open_mail_server
from mlflow_conformal.notify.wording import facts, fit_bytes, headline, one_line

SUBJECT_SIZE = 200
LINE_SIZE = 998

_ADDRESS = re.compile(r"[\w.!#$%&'*+/=^`{|}~-]+@[\w-]+(\.[\w-]+)*", re.ASCII)


@dataclass(frozen=True)
class Email:
    min_severity: Severity
    recipient: str
    sender: str
    server: MailServer

    @property
    def key(self) -> str:
        return f"email-{digest(self.recipient.lower())}"

    @property
    def name(self) -> str:
        return f"email {self.recipient}"

    def send(self, notice: Notice) -> None:
        message = self._compose(notice)
        deliver(self.name, lambda: self.server.submit(message))

    def _compose(self, notice: Notice) -> Message:
        lines = [one_line(notice.alert.message), "", one_line(notice.url), ""]
        lines += [f"{label}: {value}" for label, value in facts(notice).items()]
        body = "\n".join(lines) + "\n"
        readable_as_is = body.isascii() and max(map(len, lines)) < LINE_SIZE
        message = MIMEText(body, "plain", "us-ascii" if readable_as_is else "utf-8")
        message["Subject"] = _subject(notice)
        message["From"] = self.sender
        message["To"] = self.recipient
        message["Date"] = formatdate(usegmt=True)
        message["Message-ID"] = self._identifier(notice.key)
        message["References"] = self._identifier(notice.alert.id)
        message["Auto-Submitted"] = "auto-generated"
        return message

    def _identifier(self, text: str) -> str:
        return f"<{digest(text)}.{self.key}@{self.sender.rpartition('@')[2]}>"


def open_email(recipient: str, min_severity: Severity) -> Email:
    recipient = _checked_address(recipient.strip(), "email")
    server = open_mail_server()
    sender = variables.required(variables.SMTP_FROM, "the address that alerts come from")
    return Email(min_severity, recipient, _checked_address(sender, variables.SMTP_FROM), server)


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
