"""Lightning's Trainer with Milepost's checkpoints. See docs/guides/lightning.md.

The host has two package names. This `Trainer` is built on `lightning.pytorch`, or on the other
where only that is installed, and all else here works with either. `overrides` is the way in,
`session` wraps one call of `fit`, `resume_plan` chooses what to resume, `fitting` follows the
loops, and `fit_saving` saves, with the host's own files from `host_files`.
"""

from importlib.util import find_spec

from milepost.integrations.common import import_host

_is_alone = find_spec("pytorch_lightning") and not find_spec("lightning")
_host = import_host("pytorch_lightning" if _is_alone else "lightning.pytorch")

from milepost.integrations.lightning.overrides import Resumable, trainer_on  # noqa: E402

Trainer = trainer_on(_host.__name__, __name__)

__all__ = ["Resumable", "Trainer"]
