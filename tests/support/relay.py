"""A relay before a real server, which sees every request and can fall silent."""

import contextlib
import math
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
from mlflow.tracking._tracking_service import utils

from tests.support.stores import using_store


class Relay(BaseHTTPRequestHandler):
    """Passes requests on to a real server: the first ``answers``, unless they have the ``ending``."""

    def do_GET(self):
        relay, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        relay.seen.append(f"{self.command} {self.path}")
        if len(relay.seen) > relay.answers or self.path.endswith(relay.ending):
            relay.closing.wait()
            return
        if len(relay.seen) == relay.answers:
            # So that the test need not wait long for the answers that will not come.
            os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "1"
        headers = {"Content-Type": self.headers.get("Content-Type")}
        reply = requests.request(self.command, relay.to + self.path, data=body, headers=headers, timeout=60)
        self.send_response(reply.status_code)
        self.send_header("Content-Length", str(len(reply.content)))
        self.end_headers()
        self.wfile.write(reply.content)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET  # noqa: N815

    def log_message(self, *arguments):
        """Keep requests out of the output."""


@contextlib.contextmanager
def going_silent(server, answers, ending=()):
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay, pytest.MonkeyPatch.context() as patch:
        relay.to, relay.answers, relay.seen, relay.closing = server, answers, [], threading.Event()
        relay.ending = ending
        patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "5" if ending else "60")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        # As in a new process. MLflow would otherwise send a run's artifacts where it sent them before.
        patch.setattr(utils, "_artifact_repos_cache", type(utils._artifact_repos_cache)())
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        try:
            with using_store(f"http://127.0.0.1:{relay.server_port}"):
                yield relay
        finally:
            relay.closing.set()
            relay.shutdown()


def requests_of(server, job):
    """Run a job as a new process would, and return each HTTP request that it made, artifacts included."""
    with going_silent(server, math.inf) as relay:
        job()
    return relay.seen
