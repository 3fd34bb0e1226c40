"""Lets one rank read on in a share of a stream that the user had given to another rank.

A user divides a stream with `split_dataset_by_node`, by giving it a rank or a list of files, or by
having it ask `torch.distributed`. A stream's *identity* is a record of those three. On another
number of ranks, a copy of the stream takes on a saved identity for the rest of that epoch.
`dividing` checks that it then gives the samples that it gave before.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import torch

from milepost.data.streams import datasets_library
from milepost.data.streams.packing import pack, unpack
from milepost.scrubbing import censor

_MOST_BYTES = 1 << 16
"""A longer list would slow each save."""


def identity_of(stream: Any) -> bytes:
    """Returns the identity that a stream has on this rank, packed for a checkpoint."""
    is_bare = datasets_library.is_iterable_dataset(stream)
    held = {} if is_bare else getattr(stream, "__dict__", {})
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return pack(
        {
            "splits": list(map(datasets_library.split_of, datasets_library.streams_in(stream))),
            "attributes": {name: value for name, value in held.items() if _may_divide(value)},
            "answers": {
                "is_initialized": in_group,
                "get_rank": torch.distributed.get_rank() if in_group else 0,
                "get_world_size": torch.distributed.get_world_size() if in_group else 1,
            },
        }
    )


def take_on(twin: Any, identity: bytes) -> None:
    """Gives a new copy of a stream the attributes and the splits of an identity."""
    saved, held = unpack(identity), getattr(twin, "__dict__", {})
    held |= {name: value for name, value in saved["attributes"].items() if name in held}
    for inner, split in zip(datasets_library.streams_in(twin), saved["splits"], strict=False):
        datasets_library.set_split(inner, split)


@contextmanager
def posing(identity: bytes) -> Iterator[None]:
    """Has `torch.distributed` give this thread an identity's rank. An empty one changes nothing."""
    answers = _answers(identity) if identity else {}
    originals = {name: getattr(torch.distributed, name) for name in answers}
    for name, original in originals.items():
        setattr(torch.distributed, name, _answering(original, answers[name]))
    try:
        yield
    finally:
        vars(torch.distributed).update(originals)


def _answering(original: Callable[..., Any], answer: int) -> Callable[..., Any]:
    thread = threading.get_ident()

    def ask(group: Any = None) -> Any:
        if group is not None:
            return original(group)
        return answer if threading.get_ident() == thread else original()

    return ask


@functools.lru_cache(maxsize=64)
def _answers(identity: bytes) -> dict[str, int]:
    return dict(unpack(identity)["answers"])


def _may_divide(value: Any) -> bool:
    """Says whether a value may be a rank, a count of ranks, or a list of files with no secret."""
    if type(value) not in (list, tuple):
        return type(value) is int
    is_names = len(value) <= _MOST_BYTES and all(
        type(item) in (int, str) or isinstance(item, PurePath) for item in value
    )
    text = " ".join(map(str, value)) if is_names else None
    return text is not None and len(text) <= _MOST_BYTES and censor(text) == text
