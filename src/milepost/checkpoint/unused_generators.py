"""Recognises a global generator that a program has neither seeded nor drawn from.

Python and NumPy seed theirs from the operating system at import, so two equal runs differ in one
that they never use. Both are Mersenne Twisters of 624 words. Seeding one from an array sets its
first word to 2**31, and the first round of draws replaces that.
"""

from typing import Any

import numpy as np

_WORDS, _FIRST_WORD, _MASK = 624, 1 << 31, 0xFFFFFFFF


def is_numpys(key: Any, position: Any) -> bool:
    """Whether NumPy's state is untouched. `np.random.seed` and any draw move it off 623."""
    return _is_fresh(key, _WORDS) and type(position) is int and position == _WORDS - 1


def is_pythons(words: Any) -> bool:
    """Whether Python's state, which is its words and then its position, is untouched.

    Python mixes a seed into the words over and over, and the system's seed is as long as they are.
    So this undoes the two passes of `init_by_array`, and sees whether what went in repeats.
    """
    if not _is_fresh(words, _WORDS + 1) or words[-1] != _WORDS:
        return False
    final, base = words.tolist(), [19650218]
    for i in range(1, _WORDS):
        base.append(_mixed(base[-1], 1812433253) + i & _MASK)
    first = {i: (final[i] + i & _MASK) ^ _mixed(final[i - 1], 1566083941) for i in range(3, _WORDS)}
    seed = [first[i] - (base[i] ^ _mixed(first[i - 1], 1664525)) & _MASK for i in range(4, _WORDS)]
    return seed[0] not in seed[1:]


def _is_fresh(words: Any, length: int) -> bool:
    is_state = isinstance(words, np.ndarray) and words.dtype == np.uint32
    return is_state and words.shape == (length,) and bool(words[0] == _FIRST_WORD)


def _mixed(word: int, factor: int) -> int:
    return (word ^ word >> 30) * factor & _MASK
