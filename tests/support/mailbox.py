"""A local SMTP server that keeps what it accepts, and answers from a script."""

import asyncio
import contextlib
import email
import email.policy
from dataclasses import dataclass, field

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from tests.support.components import free_port

SILENCE = "say nothing"
HANG_UP = "close the connection"


@dataclass
class Mailbox:
    """Each message takes the next reply in ``script``, and is accepted once that is empty."""

    port: int
    password: str
    script: list = field(default_factory=list)
    recipient_script: list = field(default_factory=list)
    drops_at_quit: bool = False
    seconds_to_accept: float = 0
    offered: list = field(default_factory=list)
    accepted: list = field(default_factory=list)
    logins: list = field(default_factory=list)

    async def handle_RCPT(self, server, session, envelope, address, options):  # noqa: N802
        if self.recipient_script:
            return self.recipient_script.pop(0)
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.offered.append(message)
        reply = self.script.pop(0) if self.script else None
        if reply == SILENCE:
            await asyncio.Event().wait()
        if reply == HANG_UP:
            server.transport.abort()
        if not reply:
            self.accepted.append((envelope.rcpt_tos, message))
            await asyncio.sleep(self.seconds_to_accept)
        return reply or "250 OK"

    async def handle_QUIT(self, server, session, envelope):  # noqa: N802
        if self.drops_at_quit:
            server.transport.abort()
        return "221 Bye"

    def authenticate(self, server, session, envelope, mechanism, login):
        encrypted = server.transport.get_extra_info("ssl_object") is not None
        self.logins.append((login.login.decode(), encrypted))
        return AuthResult(success=login.password.decode() == self.password, handled=False)


@contextlib.contextmanager
def running_mailbox(*, password="", starttls=None, ssl=None):
    """It would take a password in the clear, so that a client which sends one is caught."""
    mailbox = Mailbox(free_port(), password)
    controller = Controller(
        mailbox,
        hostname="127.0.0.1",
        port=mailbox.port,
        server_hostname="localhost",
        ready_timeout=60,
        ssl_context=ssl,
        tls_context=starttls,
        authenticator=mailbox.authenticate,
        auth_require_tls=False,
    )
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()
