import gzip
import io
from datetime import timedelta
from pathlib import Path

import boto3
import fsspec
import pandas as pd
import pytest
from deltalake import write_deltalake

from mlflow_conformal import watchdog
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.sources import open_source
from mlflow_conformal.sources.locations import public_name, safe_cause
from tests.support.components import free_port
from tests.support.reading import read_column, utc
from tests.support.receiver import SILENCE, receiving


def parquet(**columns):
    content = io.BytesIO()
    pd.DataFrame(columns).to_parquet(content)
    return content.getvalue()


@pytest.fixture(scope="module")
def endpoint(s3):
    s3.create_bucket(Bucket="logs")
    for key, body in {
        "rows.csv.gz": gzip.compress(b"x;y\n1,5;a\n"),
        "served/_SUCCESS": b"",
        "served/day=2025-01-01/part-0.parquet": parquet(x=[1, 2]),
        "served/day=2025-01-02/part-0.parquet": parquet(x=[3]),
    }.items():
        s3.put_object(Bucket="logs", Key=key, Body=body)
    return s3.meta.endpoint_url


@pytest.mark.parametrize(
    ("path", "expected"),
    [("rows.csv.gz", [1.5]), ("*.gz", [1.5]), ("served/", [1, 2, 3]), ("served/*-02/*.parquet", [3])],
)
def test_files_folders_and_globs(endpoint, path, expected):
    assert read_column(f"s3://logs/{path}", "number") == expected


def test_partitions_with_keys_and_endpoint_in_the_url(endpoint):
    source = open_source(f"s3://dummy:hunter2@logs/served?endpoint_override={endpoint}")
    [chunk] = source.chunks({"x": "number"}, since=("day", utc("2025-01-02")))
    assert (source.name, source.grows, chunk["x"].tolist()) == ("s3://logs/served", True, [3])


@pytest.mark.parametrize("path", ["logs/absent.csv", "absent/rows.csv"])
def test_an_absent_object(endpoint, path):
    with pytest.raises(InputError, match=f"s3://{path} does not exist"):
        open_source(f"s3://{path}")


def test_a_store_out_of_reach_is_one_line_without_secrets(endpoint):
    with pytest.raises(JobError, match=r"^Cannot read s3://logs/rows.csv: [^\n]*$") as caught:
        open_source(f"s3://dummy:hunter2@logs/rows.csv?endpoint_override=http://127.0.0.1:{free_port()}")
    assert "hunter2" not in str(caught.value)


def test_mlflows_endpoint_is_used_too(endpoint, monkeypatch):
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    assert read_column("s3://logs/rows.csv.gz", "number") == [1.5]
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", endpoint)
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)
    assert read_column("s3://logs/rows.csv.gz", "number") == [1.5]


def test_a_delta_table(endpoint, tmp_path):
    for rows in ([1, 2], [3]):
        write_deltalake(tmp_path, pd.DataFrame({"x": rows}), mode="overwrite")
    client = boto3.client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="lake")
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        client.upload_file(file, "lake", f"served/{file.relative_to(tmp_path).as_posix()}")
    assert read_column("s3://lake/served/", "number") == [3]
    for path in ("s3://lake", "s3://lake/served/*.parquet"):
        with pytest.raises(InputError, match="Delta table"):
            open_source(path)


def test_a_signed_link(endpoint):
    client = boto3.client("s3", endpoint_url=endpoint)
    link = client.generate_presigned_url("get_object", {"Bucket": "logs", "Key": "rows.csv.gz"})
    assert open_source(link).name == f"{endpoint}/logs/rows.csv.gz"
    assert read_column(link, "number") == [1.5]
    with pytest.raises(InputError, match=r"absent\.gz does not exist"):
        open_source(link.replace("rows.csv", "absent"))
    with pytest.raises(JobError, match="Cannot read") as caught:
        open_source(f"http://127.0.0.1:{free_port()}/rows.csv?sig=hunter2")
    assert "hunter2" not in str(caught.value)


def test_other_stores_go_through_fsspec():
    store = fsspec.filesystem("memory")
    store.pipe({"/sources/a.csv": b"x,y\n1,a\n", "/sources/k=1/b.parquet": parquet(x=[2])})
    try:
        assert read_column("memory://sources", "number") == [1, 2]
        assert read_column("memory://sources/*.csv", "number") == [1]
    finally:
        store.rm("/sources", recursive=True)
    with pytest.raises(InputError, match=r"Cannot open nosuch://host/rows\.csv: .*fsspec"):
        open_source("nosuch://ada:hunter2@host/rows.csv?sig=hunter2")


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("https://host/rows.csv?X-Amz-Signature=hunter2&a=b", "https://host/rows.csv"),
        ("s3://key:hun/hunter2@logs/rows.csv", "s3://logs/rows.csv"),
        ("https://hunter2@host/rows.csv", "https://host/rows.csv"),
        ("postgresql://host/db?password=a@hunter2", "postgresql://..."),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dhunter2", "mssql+pyodbc:///"),
        ("s3://logs/ada@home/rows.csv", "s3://logs/ada@home/rows.csv"),
        ("abfs://logs@account/rows.csv", "abfs://logs@account/rows.csv"),
    ],
)
def test_names_and_messages_hold_no_secret(address, name):
    assert public_name(address) == name
    assert safe_cause(OSError(f"403 for '{address}'\nmore"), address) == f"403 for '{name}'"


@pytest.fixture
def denying():
    """The address of a store that denies every request."""
    with receiving() as receiver:
        receiver.otherwise = 403
        yield receiver.url


@pytest.mark.parametrize("path", ["rows.csv", "served/*.csv"])
def test_a_store_that_denies_the_rows_is_named_with_its_bucket(endpoint, denying, path):
    with pytest.raises(JobError, match=r"^Cannot read s3://logs/.*bucket 'logs'.*ACCESS_DENIED"):
        open_source(f"s3://logs/{path}?endpoint_override={denying}")


def test_a_link_that_never_answers_is_named_by_the_watchdog():
    reasons = []
    with receiving(SILENCE, otherwise=503) as receiver:

        def end(reason):
            reasons.append(reason)
            receiver.closing.set()

        with watchdog.watching(timedelta(seconds=1), end), pytest.raises(JobError):
            open_source(f"{receiver.url}/rows.csv?sig=hunter2")
    assert f"waiting for {receiver.url}/rows.csv. " in reasons[0]
