"""A ledger's copy in a local folder, for a job that must leave the ledger as it is."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pyarrow import fs

from mlflow_conformal import limits
from mlflow_conformal.errors import JobError
from mlflow_conformal.ledger.folder import KEY_FILE, Ledger
from mlflow_conformal.ledger.listing import File
from mlflow_conformal.sources.locations import safe_cause


def scratch_copy(ledger: Ledger, folder: str) -> Ledger:
    listing, root = ledger.listing(), ledger.root
    by_day = (*listing.all_rows.values(), *listing.labels.values())
    limits.enforce(
        sum(each.size for each in listing.files),
        limits.LEDGER_COPY_BYTES,
        "bytes in a ledger that a dry run copies",
        "Leave out --ledger, and give the rows and labels to replay.",
    )

    def copy(file: File) -> None:
        target = Path(folder, Path(file.path).relative_to(ledger.base))
        target.parent.mkdir(parents=True, exist_ok=True)
        with root.filesystem.open_input_file(file.path) as source, target.open("wb") as written:
            shutil.copyfileobj(source, written)

    try:
        for together in (*by_day, *([each] for each in listing.inbox)):
            # A job may have filed or expired them since the listing.
            with suppress(FileNotFoundError):
                ledger.read_each(together, copy)
    except OSError as error:
        raise JobError(f"Cannot copy the ledger at {root.name}: {safe_cause(error, root.address)}.") from None
    copied = replace(ledger, root=replace(root, filesystem=fs.LocalFileSystem(), path=folder), base=folder)
    if key := ledger.get(KEY_FILE):
        copied.put(KEY_FILE, key)
    return copied
