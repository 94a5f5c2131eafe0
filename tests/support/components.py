"""Real components that a machine may lack: the public data sets, PostgreSQL, a browser, Java."""

import os
import shutil
import socket
import subprocess
import tempfile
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


def new_database(server):
    import sqlalchemy

    name = f"test_{uuid.uuid4().hex}"
    engine = sqlalchemy.create_engine(f"{server}/postgres", isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    engine.dispose()
    return f"{server}/{name}"


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty PostgreSQL database."""
    return new_database(postgres_server)
