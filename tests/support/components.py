"""Real components that a machine may lack: the public data sets, PostgreSQL, MariaDB, a browser, Java."""

import importlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest

PUBLISHED = {
    "online_shoppers_intention.csv": "doi:10.24432/C5F88Q",
    "hour.csv": "doi:10.24432/C5W894",
    "Occupancy_Estimation.csv": "doi:10.24432/C5P605",
}


def unavailable(reason):
    """Skip the test, or fail it where every component is meant to be present."""
    if os.environ.get("CONFORMAL_REQUIRE_COMPONENTS"):
        pytest.fail(reason)
    pytest.skip(reason)


def real_data(name):
    folder = os.environ.get("CONFORMAL_TEST_DATA")
    if not folder or not (Path(folder) / name).is_file():
        if name not in PUBLISHED:
            # CI cannot fetch it, and so cannot require it.
            pytest.skip(f"CONFORMAL_TEST_DATA has no {name}, which is not published")
        unavailable(f"set CONFORMAL_TEST_DATA to a folder that holds {name}, published at {PUBLISHED[name]}")
    return Path(folder).resolve() / name


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def postgres_server():
    """The URL of a private PostgreSQL server, without a database name."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if not found[-1]:
        unavailable("PostgreSQL is not installed (Debian: apt-get install postgresql)")
    programs, port = Path(found[-1]).parent, free_port()
    # PostgreSQL refuses to run as root.
    user = "postgres" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "tester", "--auth=trust", "--no-sync", "-E", "UTF8")
        options = f"-p {port} -h 127.0.0.1 -k {folder} -c fsync=off"
        run("pg_ctl", "-o", options, "-l", f"{folder}/log", "-w", "start")
        yield f"postgresql+psycopg2://tester@127.0.0.1:{port}"
        run("pg_ctl", "-m", "immediate", "-w", "stop")


@pytest.fixture(scope="session")
def mariadb_server():
    """The URL of a private MariaDB server, five hours behind UTC, without a database name."""
    program, port = shutil.which("mariadbd", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin"), free_port()
    if not program:
        unavailable("MariaDB is not installed (Debian: apt-get install mariadb-server)")
    with tempfile.TemporaryDirectory() as folder:
        # Without grant tables it needs no set-up, and takes any user.
        settings = f"--no-defaults --skip-grant-tables --bind-address=127.0.0.1 --port={port} --user=root"
        settings += " --default-time-zone=-05:00 --character-set-server=utf8mb4"
        settings += " --innodb-flush-log-at-trx-commit=0 --innodb-log-file-size=8M"
        places = [f"--datadir={folder}", f"--socket={folder}/socket", f"--log-error={folder}/log"]
        server = subprocess.Popen([program, *settings.split(), *places])
        try:
            while not Path(folder, "socket").exists():
                assert server.poll() is None, Path(folder, "log").read_text()
                time.sleep(0.1)
            yield f"mysql+pymysql://tester@127.0.0.1:{port}"
        finally:
            server.kill()
            server.wait()


def new_database(server):
    import sqlalchemy

    name = f"test_{uuid.uuid4().hex}"
    existing = "postgres" if server.startswith("postgres") else "information_schema"
    engine = sqlalchemy.create_engine(f"{server}/{existing}", isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    engine.dispose()
    return f"{server}/{name}"


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty PostgreSQL database."""
    return new_database(postgres_server)


@pytest.fixture
def mariadb(mariadb_server):
    """The URL of an empty MariaDB database."""
    return new_database(mariadb_server)


def library(name):
    """Import one of the heavy libraries of the extra `test-models`."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        unavailable(f'{name} is not installed (pip install -c constraints.txt ".[test-models]")')


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A client of an S3-compatible server, to which the environment leads every other client too."""
    import boto3
    from moto.server import ThreadedMotoServer

    port, nowhere = free_port(), str(tmp_path_factory.mktemp("aws") / "absent")
    url = f"http://127.0.0.1:{port}"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL_S3": url,
            "AWS_CONFIG_FILE": nowhere,
            "AWS_SHARED_CREDENTIALS_FILE": nowhere,
        }.items():
            patch.setenv(name, value)
        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        server.start()
        yield boto3.client("s3", endpoint_url=url)
        server.stop()
