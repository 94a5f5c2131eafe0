"""A local HTTP server that records what is posted to it, and answers from a script."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SILENCE = "say nothing"
TRICKLE = "send a reply a byte at a time, without end"
HANG_UP = "close the connection"


@dataclass(frozen=True)
class Request:
    path: str
    headers: Message
    body: bytes
    arrived: float = field(default_factory=time.monotonic)

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Receiver:
    """Each request takes the next step of ``script``, then ``otherwise`` once that is empty.

    A step is a status, a pair of status and headers, SILENCE, TRICKLE or HANG_UP.
    """

    url: str = ""
    script: list = field(default_factory=list)
    otherwise: object = 200
    requests: list[Request] = field(default_factory=list)
    closing: threading.Event = field(default_factory=threading.Event)

    @property
    def documents(self):
        return [request.json for request in self.requests]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server.receiver
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        step = receiver.script.pop(0) if receiver.script else receiver.otherwise
        receiver.requests.append(Request(self.path, self.headers, body))
        with contextlib.suppress(OSError):
            if step == SILENCE:
                receiver.closing.wait()
            elif step == TRICKLE:
                self.wfile.write(b"HTTP/1.1 200 OK\r\nPadding: ")
                while not receiver.closing.wait(0.05):
                    self.wfile.write(b".")
            elif step != HANG_UP:
                # Many servers quote the request in their errors.
                self.answer(self.path.encode() + body, *(step if isinstance(step, tuple) else (step, {})))

    do_GET = do_HEAD = do_PUT = do_POST  # noqa: N815

    def answer(self, body, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        """Keep requests out of the output that tests inspect."""


@contextlib.contextmanager
def receiving(*script, otherwise=200, tls=None):
    """Run a Receiver on a free local port. ``tls`` is a server's SSL context."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.receiver = Receiver(url, list(script), otherwise)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.receiver
        finally:
            server.receiver.closing.set()
            server.shutdown()
