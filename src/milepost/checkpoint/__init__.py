"""The checkpoint store: saves a training state, keeps a directory of such saves, and reads them.

`writer` saves through `save/`, and `checkpoint` restores through `load/`. `state/` says what a
state may hold, `format/` how it lies on disk, and `layouts/` opens other tools' files too.
`directory/` has the lock, retention and recovery, and `mirror/` the copy in a second place.

Other packages import only the names here, and no module inside the store. Listing, leasing and
verifying work without torch, so what needs torch or NumPy is imported on first use.
"""

# Every name that is imported here is exported, so no `__all__` lists them again.
# mypy: implicit-reexport
# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING

from milepost.checkpoint.checkpoint import Checkpoint, checkpoint_at, newest_first
from milepost.checkpoint.directory.keep_rules import best_step
from milepost.checkpoint.directory.leases import Lease, leasing, register_follower
from milepost.checkpoint.directory.owner import expect_writer, note_writer_finished
from milepost.checkpoint.directory.pruning import SLIMMED, plan_pruning, prune
from milepost.checkpoint.directory.repair import repair
from milepost.checkpoint.directory.retention import last_finite_steps
from milepost.checkpoint.directory.view import CheckpointFacts, DirectoryView
from milepost.checkpoint.directory.writer_status import writer_state
from milepost.checkpoint.format.attached import place_of
from milepost.checkpoint.format.chunks import Files, locate_file
from milepost.checkpoint.format.manifest import amend_values, encode_scores
from milepost.checkpoint.format.names import (
    IMPLICIT,
    MANIFEST,
    RECORD,
    above_shelf,
    check_follower_name,
    folder_name,
    is_item_name,
    part_of,
    shelf_of,
    step_of,
    store_of,
)
from milepost.checkpoint.layouts.foreign import HuggingFaceLayout, TorchSaveLayout
from milepost.checkpoint.layouts.native import find_manifest
from milepost.checkpoint.metrics import CheckpointMetrics
from milepost.checkpoint.mirror.history import real_path
from milepost.checkpoint.mirror.readonly import is_mirror_ahead, send_without_writer
from milepost.checkpoint.mirror.target import MirrorTarget, locate_mirror
from milepost.checkpoint.policy import Every, Keep, Mode, Overlap, ScoreName
from milepost.checkpoint.resolver import (
    checkpoints,
    directory_of,
    has_been_emptied,
    is_attached_item,
    is_one_checkpoint,
    make_hosted,
    resolve,
    resolve_all,
)
from milepost.checkpoint.twins import are_twins
from milepost.checkpoint.watching import Watcher, watch

if TYPE_CHECKING:
    from milepost.checkpoint.comparison import Difference, compare, digest_of
    from milepost.checkpoint.conversion import convert
    from milepost.checkpoint.dry_restore import DryRestore
    from milepost.checkpoint.load.peft_adapters import require_fitting_adapter
    from milepost.checkpoint.load.tree import ORIGIN
    from milepost.checkpoint.mirror.file_rules import Check, CheckpointRule, FileRule, RecordRule
    from milepost.checkpoint.mirror.transfer import copy_checkpoints
    from milepost.checkpoint.outlining import outline
    from milepost.checkpoint.save.attachments import Attachments
    from milepost.checkpoint.save.capture import can_be_stored
    from milepost.checkpoint.save.extents import Origins
    from milepost.checkpoint.save.file_images import (
        Span,
        safetensors_image,
        spans_in_torch_file,
        torch_image,
    )
    from milepost.checkpoint.schedule_free import EvaluationPoint
    from milepost.checkpoint.state.attributes import ChangedAttributes, is_clock, names_used_by
    from milepost.checkpoint.state.objects import (
        Attributes,
        attributes_of,
        kind_of,
        set_attribute,
    )
    from milepost.checkpoint.state.parts import (
        StateIndex,
        check_state,
        is_record,
        is_restored_in_place,
        is_stateful,
        walk,
    )
    from milepost.checkpoint.writer import CheckpointWriter, Outcome

_ON_FIRST_USE = {
    "writer": ["CheckpointWriter", "Outcome"],
    "comparison": ["Difference", "compare", "digest_of"],
    "outlining": ["outline"],
    "conversion": ["convert"],
    "load.peft_adapters": ["require_fitting_adapter"],
    "load.tree": ["ORIGIN"],
    "mirror.file_rules": ["Check", "CheckpointRule", "FileRule", "RecordRule"],
    "mirror.transfer": ["copy_checkpoints"],
    "save.capture": ["can_be_stored"],
    "save.attachments": ["Attachments"],
    "save.extents": ["Origins"],
    "save.file_images": ["Span", "safetensors_image", "spans_in_torch_file", "torch_image"],
    "dry_restore": ["DryRestore"],
    "schedule_free": ["EvaluationPoint"],
    "state.attributes": ["ChangedAttributes", "is_clock", "names_used_by"],
    "state.objects": ["Attributes", "attributes_of", "kind_of", "set_attribute"],
    "state.parts": [
        "StateIndex",
        "check_state",
        "is_record",
        "is_restored_in_place",
        "is_stateful",
        "walk",
    ],
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _ON_FIRST_USE.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
