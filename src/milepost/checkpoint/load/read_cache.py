"""Spares a follower reading again the frozen weights that its model still holds.

This applies to *steady* tensors, which the saves keep in files that one checkpoint shares with the
next. A tensor is skipped if its stored bytes are those that were read last time, and its live
values still have the fingerprint that they had then.
"""

import torch
import xxhash

from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import Manifest, StoredTensor
from milepost.checkpoint.load.tensor_reader import local_box
from milepost.tensors.dtensors import local_part
from milepost.tensors.fingerprints import fingerprints

Pair = tuple[StoredTensor, torch.Tensor]
"""A stored tensor, and the live one that is to take its values."""
ReadHistory = dict[str, tuple[bytes, bytes]]
"""By tensor, a digest of the stored bytes that were last read, and their fingerprint in memory."""


class ReadCache:
    """Decides which tensors one restore must read, and keeps a follower's `history` up to date.

    The history says nothing about any live tensor. Its fingerprint is taken anew each time, since
    an evaluation may write to the weights. Without a history, everything is read.
    """

    def __init__(self, manifest: Manifest, history: ReadHistory | None) -> None:
        self._history = {} if history is None else history
        self._steady = {
            label: _digest(file.header_checksum, file.chunk_size, file.checksums)
            for label, file in (manifest.files.items() if history is not None else ())
            if file.sharing
        }

    def to_read(self, pairs: list[Pair]) -> list[Pair]:
        """The pairs whose live tensor isn't known to equal the stored one at this moment."""
        expected = {
            place: known[1]
            for place, (name, source) in self._sources(pairs).items()
            if (known := self._history.get(name)) and known[0] == source
        }
        found = _fingerprints(pairs, list(expected))
        held = {place for place, fingerprint in found.items() if fingerprint == expected[place]}
        return [pair for place, pair in enumerate(pairs) if place not in held]

    def note_read(self, pairs: list[Pair]) -> None:
        """Adds pairs to the history. Call it right after the read, before a user's code runs."""
        sources = self._sources(pairs)
        for place, fingerprint in _fingerprints(pairs, list(sources)).items():
            name, source = sources[place]
            self._history[name] = source, fingerprint

    def _sources(self, pairs: list[Pair]) -> dict[int, tuple[str, bytes]]:
        """By place, a name for each tensor that lies in steady files, and which bytes it gets."""
        sources = {}
        for place, (stored, live) in enumerate(pairs if self._steady else ()):
            if stored.pieces and all(piece.file in self._steady for piece in stored.pieces):
                part = names.part_of(stored.pieces[0].file)
                pieces = [(self._steady[piece.file], *piece[1:]) for piece in stored.pieces]
                source = _digest(stored.key, stored.dtype, pieces, local_box(stored, live))
                sources[place] = f"{part}/{stored.key}", source
        return sources


def _digest(*facts: object) -> bytes:
    return xxhash.xxh3_128_digest(repr(facts).encode())


def _fingerprints(pairs: list[Pair], places: list[int]) -> dict[int, bytes]:
    try:
        found = fingerprints([local_part(pairs[place][1]) for place in places])
    except torch.OutOfMemoryError:  # Without a fingerprint, a tensor is simply read.
        return {}
    return dict(zip(places, found, strict=True))
