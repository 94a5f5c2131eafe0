"""A ledger's copy in a local folder, for a job that must leave the ledger as it is."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pyarrow import fs

from mlflow_conformal import limits
from mlflow_conformal.errors import JobError
from mlflow_conformal.ledger.folder import Ledger
from mlflow_conformal.sources.secrecy import safe_cause


def scratch_copy(ledger: Ledger, folder: str) -> Ledger:
    listing, root = ledger.listing(), ledger.root
    by_day = (*listing.all_rows.values(), *listing.labels.values(), listing.inbox)
    files = [each for day in by_day for each in day]
    limits.enforce(
        sum(each.size for each in files),
        limits.LEDGER_COPY_BYTES,
        "bytes in a ledger that a dry run copies",
        "Leave out --ledger, and give the rows and labels to replay.",
    )
    try:
        for file in files:
            target = Path(folder, Path(file.path).relative_to(ledger.base))
            target.parent.mkdir(parents=True, exist_ok=True)
            # A job may have filed or expired it since the listing.
            with (
                suppress(FileNotFoundError),
                root.filesystem.open_input_file(file.path) as source,
                target.open("wb") as copy,
            ):
                shutil.copyfileobj(source, copy)
    except OSError as error:
        raise JobError(f"Cannot copy the ledger at {root.name}: {safe_cause(error, root.address)}.") from None
    return replace(ledger, root=replace(root, filesystem=fs.LocalFileSystem(), path=folder), base=folder)
