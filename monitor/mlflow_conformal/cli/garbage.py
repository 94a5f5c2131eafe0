"""Python's search for reference cycles, which would take two seconds over the libraries' million objects."""

import gc
import sys


def spare_libraries() -> None:
    """Keep what imports make out of every search. Cycles that are made between imports are still freed."""
    loaded = 0

    def before_search(phase: str, _: object) -> None:
        nonlocal loaded
        if phase == "start" and len(sys.modules) > loaded:
            loaded = len(sys.modules)
            gc.freeze()

    gc.set_threshold(20_000)
    gc.callbacks.append(before_search)
