"""Pauses Python's garbage collector while a state is being traversed, or a library imported.

Both allocate many long-lived objects, which triggers full collections. With torch imported, each
takes a tenth of a second and frees nothing.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def paused() -> Iterator[None]:
    """This affects every thread, so keep slow work, such as reading tensors, out of the block."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _is_paused = False
        gc.enable()


def _end_in_child() -> None:
    if _is_paused:
        gc.enable()


# A data loader's `state_dict` may fork its workers, which would never leave the block.
os.register_at_fork(after_in_child=_end_in_child)
