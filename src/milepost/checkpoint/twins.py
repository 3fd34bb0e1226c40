"""Finds what two checkpoints have in common from their checksums, and so without torch.

Two tensor files are *twins* if all their checksums agree. Both are still read, since one that is
damaged no longer equals the other.
"""

import json

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.format.chunks import Files
from milepost.checkpoint.format.manifest import Manifest
from milepost.checkpoint.format.names import RECORD


def are_twins(first: Checkpoint, second: Checkpoint) -> bool:
    """Whether two checkpoints store the same values in the same way. Raises DamagedError.

    False doesn't mean that they differ: one may be sharded otherwise, or be another tool's.
    """
    if first.is_foreign or second.is_foreign:
        return False
    one, other = first.manifest, second.manifest
    return (
        _twin_labels(one, other) == one.files.keys() == other.files.keys()
        and _trees_of(one) == _trees_of(other)
        and list(one.all_tensors()) == list(other.all_tensors())
        and one.tensor_ids == other.tensor_ids
        and verified_twins(first, second) == one.files.keys()
    )


def verified_twins(first: Checkpoint, second: Checkpoint) -> set[str]:
    """Returns the labels of the files that are twins. Raises DamagedError if one is damaged."""
    labels = _twin_labels(first.manifest, second.manifest)
    for checkpoint in (first, second) if labels else ():
        with checkpoint.reading():
            Files(checkpoint.location, checkpoint.manifest.files).verify(labels)
    return labels


def _twin_labels(one: Manifest, other: Manifest) -> set[str]:
    return {
        label
        for label, file in one.files.items()
        if (twin := other.files.get(label))
        and (file.size, file.chunk_size, file.checksums)
        == (twin.size, twin.chunk_size, twin.checksums)
    }


def _trees_of(manifest: Manifest) -> str:
    """As text, since Python takes 1, 1.0 and True for equal."""
    return json.dumps({name: trees for name, trees in manifest.parts.items() if name != RECORD})
