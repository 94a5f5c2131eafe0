"""Telling what people wrote in a description from what jobs wrote."""

from mlflow_conformal.store.description import parted


def without_blocks(text):
    before, _, after = parted(text)
    return "\n\n".join(filter(None, [before, after]))
