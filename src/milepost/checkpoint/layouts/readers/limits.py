"""How much another tool's files may ask of a reader.

A few bytes of a pickle can stand for gigabytes, so each size and count is compared with its limit
before the time or the memory is spent. `docs/guides/other-formats.md` states the main ones.
"""

from milepost.checkpoint.format.tensor_file import MAX_HEADER_BYTES

PICKLE_BYTES = 1 << 30
"""Tensors lie outside the pickle, but NumPy's arrays lie in it."""
JSON_BYTES = MAX_HEADER_BYTES
ZIP_DIRECTORY_BYTES = 16 << 20
VALUES = 5_000_000
"""The opcodes of a pickle, of which a tensor takes about 30, or the values of a JSON file."""
DEPTH = 1000
KEPT_DEPTH = 48
"""What nests deeper than this, but within `DEPTH`, is left out by name."""
NAME_LENGTH = 1000
INTEGER_BITS = 8192
EQUAL_HASHES = 256
"""A dict takes time quadratic in the number of its keys that have one hash."""


class LimitError(Exception):
    """A file is past a limit. `ForeignFiles.parsing` adds the file's name."""


def at_most(amount: int, limit: int, what: str) -> None:
    """Raises LimitError if `amount` is above `limit`. `what` is its unit, for the message."""
    if amount > limit:
        raise LimitError(f"it has more than {limit:,} {what}")


def tensor_bytes(file_bytes: int) -> int:
    """The most bytes of tensors for files of this size. Views can overlap or repeat."""
    return 16 * file_bytes + (512 << 20)


class Budget:
    """Limits how many values a checkpoint may hold, by the size of its files.

    A value counts each time that it is referred to, since nested references multiply.
    """

    def __init__(self) -> None:
        self.spent = 0
        self._allowed = 100_000

    def allow_for(self, size: int) -> None:
        """Raises the limit for a pickle or a JSON file of `size` bytes."""
        self._allowed += min(20 * size, 2 * VALUES) + size // 16

    def spend(self, count: int) -> None:
        """Counts more values, and raises LimitError once there are too many."""
        self.spent += count
        if self.spent > self._allowed:
            at_most(self.spent, self._allowed, "values, counting each reference to a shared one")
