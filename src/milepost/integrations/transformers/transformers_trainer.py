"""The Trainer, the mixin for its subclasses, and the same overrides for `patch`.

Each override takes the host's own method first, bound to the trainer. All else that Milepost
replaces, it replaces on one trainer and for one call of `train`, in `training` and `host_saving`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from transformers import TrainingArguments
from transformers.trainer import Trainer as StockTrainer

import milepost as mp
from milepost.errors import require
from milepost.integrations.common import Options, replaced, wrapping
from milepost.integrations.transformers.host_saving import without_tokens
from milepost.integrations.transformers.training import Training
from milepost.runtime.check_orders import stand_in_for

Stock = Callable[..., Any]

_NOT_FOR_THE_HUB = (".milepost/", "ckpt-*/", "damaged-*/", "abandoned-*/", "replaced-*/")

if TYPE_CHECKING:
    _Host: TypeAlias = StockTrainer
else:
    _Host = object


def _init(stock: Stock, trainer: Any, *arguments: Any, **keywords: Any) -> None:
    vars(trainer).setdefault("_milepost_options", Options.take_from(keywords))
    given = [*arguments, *keywords.values()]
    args: Any = next((value for value in given if isinstance(value, TrainingArguments)), None)
    if args and (stand_in := stand_in_for(args.output_dir)):
        args.output_dir, args.report_to, args.push_to_hub = str(stand_in), [], False
    # The host can't save the optimizer of a model that was sharded as it was loaded, so it insists
    # on this setting. Milepost can.
    is_sharded = any(getattr(v, "is_distributed_loading_by_transformers", False) for v in given)
    if args and is_sharded and not args.save_only_model:
        args.save_only_model = True
        stock(*arguments, **keywords)
        args.save_only_model = trainer.args.save_only_model = False
    else:
        stock(*arguments, **keywords)


def _train(
    stock: Stock,
    trainer: Any,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    *rest: Any,
    **keywords: Any,
) -> Any:
    args, request = trainer.args, resume_from_checkpoint
    options = vars(trainer).get("_milepost_options") or Options()
    saves = args.save_strategy != "no" or options.every or vars(args).get("enable_jit_checkpoint")
    if stand_in := stand_in_for(args.output_dir):
        require(saves and trial is None, "This training saves nothing that could be resumed.")
        args.output_dir, request = str(stand_in), None
    if trial is not None or not (saves or request) or "_milepost_is_training" in vars(trainer):
        return stock(request, trial, *rest, **keywords)
    if args.push_to_hub:
        _keep_ours_off_the_hub(trainer)
    attempts: list[object] = []

    def run_loop(stock_loop: Stock, batch_size: int | None = None, **given: Any) -> Any:
        """With `auto_find_batch_size`, the host calls this again once memory has run out."""
        attempts.append(batch_size)
        with ExitStack() as stack:
            asked = None if attempts[1:] and not request else request
            training = Training(trainer, options, asked, stack, is_retry=bool(attempts[1:]))
            return training.run(stock_loop, batch_size, given)

    with (
        replaced(trainer, "_milepost_is_training", True),
        wrapping(trainer, "_inner_training_loop", run_loop),
    ):
        output = stock(None, trial, *rest, **keywords)
    if not attempts:
        raise mp.UsageError(
            f"{type(trainer).__name__} has a training loop of its own, so Milepost has neither "
            "resumed nor checked it. Its files are as it wrote them."
        )
    return output


def _save(stock: Stock, trainer: Any, *arguments: Any, **keywords: Any) -> None:
    """The host pickles its arguments beside the weights, and would publish `hub_token` so."""
    is_checkpoint = "_milepost_is_saving" in vars(trainer)  # `host_saving` sees to that there.
    with replaced(trainer, "args", trainer.args if is_checkpoint else without_tokens(trainer.args)):
        stock(*arguments, **keywords)


def _push_to_hub(stock: Stock, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    _keep_ours_off_the_hub(trainer)
    return stock(*arguments, **keywords)


def _keep_ours_off_the_hub(trainer: Any) -> None:
    """The host uploads its whole folder, less what a `.gitignore` there names."""
    if trainer.args.should_save:
        rules = Path(trainer.args.output_dir, ".gitignore")
        present = rules.read_bytes().splitlines() if rules.exists() else []
        missing = [rule.encode() for rule in _NOT_FOR_THE_HUB if rule.encode() not in present]
        rules.parent.mkdir(parents=True, exist_ok=True)
        rules.write_bytes(b"".join(line + b"\n" for line in present + missing))


OVERRIDES: dict[str, Stock] = {
    "__init__": _init,
    "train": _train,
    "_save": _save,
    "push_to_hub": _push_to_hub,
}


class Resumable(_Host):
    """Makes any subclass of the Trainer resumable: `class T(Resumable, SFTTrainer)`.

    It takes a Checkpointer's keywords `every`, `keep`, `overlap`, `memory`, `mirror`, `log`,
    `stall_timeout`, `allow_change` and `exact`.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        order = cls.__mro__
        if StockTrainer in order[: order.index(Resumable)]:
            raise mp.UsageError(
                f"Resumable must come first among the bases of {cls.__name__}, as in "
                f"`class {cls.__name__}(Resumable, SFTTrainer)`."
            )

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        _init(super().__init__, self, *arguments, **keywords)

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        """Trains, from the newest intact checkpoint in `output_dir` if there is one."""
        return _train(super().train, self, *arguments, **keywords)

    def push_to_hub(self, *arguments: Any, **keywords: Any) -> Any:
        """Uploads as the host does, without Milepost's own files."""
        return _push_to_hub(super().push_to_hub, self, *arguments, **keywords)

    def _save(self, *arguments: Any, **keywords: Any) -> None:
        _save(super()._save, self, *arguments, **keywords)


class Trainer(Resumable, StockTrainer):
    """`transformers.Trainer`, which saves in the background and resumes by itself, bit for bit."""
