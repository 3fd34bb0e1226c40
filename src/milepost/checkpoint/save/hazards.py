"""Data loaders that a state can hold, but that won't resume exactly in the user's own loop."""

import logging
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from milepost.checkpoint.state import parts
from milepost.data.seeding import RNG
from milepost.data.sources import shuffle_generators

logger = logging.getLogger(__name__)


def warn_of_inexact_data(state: Mapping[str, Any]) -> None:
    stateful = {path: value for path, value in parts.walk(state) if parts.is_stateful(value)}
    has_rng = any(isinstance(value, RNG) for value in stateful.values())
    for path, value in stateful.items():
        if shuffle_generators(value):
            logger.warning(
                "%s is a shuffled stream, whose state leaves out its buffer, so a resume will lose "
                "samples. Shuffle the data before streaming it, or let mp.Trainer replay it.",
                path,
            )
        elif has_rng and isinstance(value, DataLoader):
            logger.warning(
                "%s is a torch DataLoader. It draws from torch's generator again when it is opened "
                "after a resume, which is then not exact. %s.",
                *(path, parts.LOADER_ADVICE),
            )
