"""A ledger's copy in a local folder, for a job that must leave the ledger as it is."""

from contextlib import suppress
from dataclasses import replace

from mlflow_conformal import limits
from mlflow_conformal.ledger.folder import KEY_FILE, File, Ledger
from mlflow_conformal.sources.locations import open_root


def scratch_copy(ledger: Ledger, folder: str) -> Ledger:
    listing = ledger.listing()
    limits.enforce(
        sum(each.size for each in listing.files),
        limits.LEDGER_COPY_BYTES,
        "bytes in a ledger that a dry run copies",
        "Leave out --ledger, and give the rows and labels to replay.",
    )

    copied = replace(ledger, root=open_root(folder), base=folder)

    def copy(file: File) -> None:
        with ledger.opened(file) as opened:
            copied.put(file.path.removeprefix(f"{ledger.base}/"), opened.read())

    for together in (*listing.all_rows.values(), *listing.labels.values(), *([x] for x in listing.inbox)):
        # A job may have filed or expired them since the listing.
        with suppress(FileNotFoundError):
            ledger.read_each(together, copy)
    if key := ledger.get(KEY_FILE):
        copied.put(KEY_FILE, key)
    return copied
