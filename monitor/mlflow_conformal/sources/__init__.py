"""Rows in, from wherever they live and however they were saved; and tables out."""

from mlflow_conformal.sources.locations import NoFilesError
from mlflow_conformal.sources.opening import open_source
from mlflow_conformal.sources.options import ReadOptions
from mlflow_conformal.sources.source import Source
from mlflow_conformal.sources.times import parse_time
from mlflow_conformal.sources.writing import write_csv, write_table

__all__ = [
    "NoFilesError",
    "ReadOptions",
    "Source",
    "open_source",
    "parse_time",
    "write_csv",
    "write_table",
]
