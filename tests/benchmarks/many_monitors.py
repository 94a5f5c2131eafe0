"""Many monitors beside a store that is far away."""

import contextlib
import json
import socket
import socketserver
import threading
import time

import mlflow

import mlflow_conformal as mc
from tests.benchmarks.measuring import faster, process
from tests.benchmarks.workload import COMMAND, conformal, traffic
from tests.support.stores import running_server, using_store

DELAY = 0.03
ROWS_A_DAY = 1_000


@contextlib.contextmanager
def far_away(url):
    """Give an address that leads to a local server, and holds each request back for ``DELAY``."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            answered = threading.Event()
            answered.set()
            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as server:
                answers = threading.Thread(target=relay, args=(server, self.request, answered.set))
                answers.start()
                relay(
                    self.request,
                    server,
                    lambda: answered.is_set() and (answered.clear() or time.sleep(DELAY)),
                )
                answers.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relays:
        relays.daemon_threads = True
        threading.Thread(target=relays.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relays.server_address[1]}"
        relays.shutdown()


def relay(source, target, before_sending):
    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            before_sending()
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def workers(workload):
    """One whole `run` process on 50 models, each taking a new day of 1,000 rows, beside `--workers 1`. A
    relay adds 30 ms to each request to an MLflow server over SQLite, which shares the machine's cores. One
    run of each.
    """
    count, folder = workload.sized(50), workload.folder / "workers"
    folder.mkdir()
    monitors = [{"model": f"models:/m{number}@champion"} for number in range(count)]
    file = folder / "monitors.yaml"
    file.write_text(json.dumps({"defaults": {"data": "day.parquet", "time": "time"}, "monitors": monitors}))

    def run(day, *flags):
        traffic(day * ROWS_A_DAY, ROWS_A_DAY, ROWS_A_DAY).to_parquet(folder / "day.parquet")
        return process(COMMAND, "run", file, *flags).seconds

    with running_server(f"sqlite:///{folder / 'mlflow.db'}", folder) as url, far_away(url) as distant:
        with using_store(url):
            logged, client = mc.log_model(conformal("binary"), name="model"), mlflow.MlflowClient()
            for number in range(count):
                mlflow.register_model(logged.model_uri, f"m{number}")
                client.set_registered_model_alias(f"m{number}", "champion", "1")
            run(0, "--workers", "2")
        with using_store(distant):
            ours, in_turn = run(1), run(2, "--workers", "1")
    yield faster(f"`run` on {count} monitors, 30 ms from the store", ours, "one after another", in_turn)


ROWS = {"workers": workers}
