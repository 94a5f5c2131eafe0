"""Telling what people wrote in a description from what jobs wrote."""

from mlflow_conformal.store.description import _LEAD, blocks_in, with_block


def without_blocks(text):
    text = _LEAD.sub("", text)
    for marker in blocks_in(text):
        text = with_block(text, marker, "")
    return text
