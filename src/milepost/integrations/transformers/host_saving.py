"""Has the host write its `checkpoint-N`, and attaches that folder to one of Milepost's saves.

The host's `_save_checkpoint` runs unchanged. Meanwhile `torch.save` and safetensors' `save_file`
only note what they are given, and the folder lies out of sight until it is durable. Where other
code may look at the files, they are there for it as usual, and only their checks are put off.
"""

from __future__ import annotations

import copy
import functools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import TrainerCallback, modeling_utils

from milepost.checkpoint import (
    Attachments,
    CheckpointWriter,
    Origins,
    Span,
    safetensors_image,
    spans_in_torch_file,
    torch_image,
    walk,
)
from milepost.integrations.common import replaced, wrapping
from milepost.integrations.transformers.live_state import inner_optimizer_of, is_left_to_the_host
from milepost.scrubbing import is_secret, without_credentials
from milepost.tensors import subclasses, wrappers
from milepost.tensors.dtensors import is_dtensor

_KNOWN = ("transformers", "peft", "trl", "sentence_transformers", "accelerate", "milepost")
"""The packages whose saving is known not to read back what it has just written."""
_LEAST_DEFERRED_BYTES = 64 << 10
_UPLOADS: dict[str, Callable[[Any], object]] = {
    "WandbCallback": lambda callback: callback._log_model == "checkpoint",
    "MLflowCallback": lambda callback: vars(callback).get("_log_artifacts"),
    "TrackioCallback": lambda _: False,
    "SwanLabCallback": lambda _: False,
}
"""Whether one of the host's own callbacks does anything in its `on_save`."""

_save_file = safetensors.torch.save_file


def without_tokens(args: Any) -> Any:
    """Returns a copy of the training's arguments that is fit to be pickled."""
    public = copy.copy(args)
    for name, value in vars(args).items():
        safe = None if is_secret(name, value) else without_credentials(value, name)
        if safe is not value and safe != value:
            vars(public)[name] = safe
    return public


def item_of(step: int) -> str:
    """Returns the name of the host's folder for a step."""
    return f"checkpoint-{step}"


class HostSaving:
    """Runs a training's host saves. `on_showing` hears of a step that shows before its save."""

    def __init__(
        self, trainer: Any, writer: CheckpointWriter, on_showing: Callable[[int], None]
    ) -> None:
        self._trainer, self._writer, self._on_showing = trainer, writer, on_showing
        self._must_gather = False

    def save(self, stock: Callable[[], object], best: str | None) -> Attachments:
        """Calls the host's `_save_checkpoint`, after which `best` is its best checkpoint.

        All ranks call it together. The writer's next save has the result attached.
        """
        trainer, ranks = self._trainer, self._writer.ranks
        args, state = trainer.args, trainer.state
        attachments = self._writer.attach(state.global_step, is_hosted=True)
        attachments.items = [item := item_of(state.global_step)]
        is_apart = args.save_on_each_node or not self._writer.ranks_share_a_disk
        is_in_place = args.push_to_hub or is_apart or not _saves_as_known(trainer)
        is_awaited = is_in_place or any(map(_looks_at_saves, trainer.callback_handler.callbacks))
        if is_awaited:
            self._on_showing(state.global_step)
        if is_in_place:
            attachments.make_way_for(item)
        base = Path(args.output_dir if is_in_place else attachments.home.path).absolute()
        writes = _Writes(attachments, base, args, defers=not is_awaited)
        with ExitStack() as stack:
            if not is_in_place:
                stack.enter_context(
                    replaced(trainer, "_get_output_dir", lambda *_, **__: str(base))
                )
            if ranks.is_rank_zero or not is_apart:  # Retention does that, once the save is durable.
                stack.enter_context(replaced(args, "save_total_limit", None))
            stack.enter_context(
                wrapping(state, "save_to_json", functools.partial(_with, state, best))
            )
            stack.enter_context(replaced(trainer, "_milepost_is_saving", True))
            if not (is_left_to_the_host(trainer) or is_in_place):
                self._without_a_gather(attachments, writes, stack)
            elif vars(trainer).get("is_distributed_loading_by_transformers"):
                stack.enter_context(replaced(args, "save_only_model", True))
            config = getattr(trainer.model, "config", None)
            for name, value in getattr(config, "__dict__", {}).items():
                if isinstance(value, str) and without_credentials(value, name) is None:
                    stack.enter_context(replaced(config, name, None))
            attachments.note_weights(trainer.model.parameters(), trainer.model.buffers())
            stack.enter_context(writes.intercepted())
            stock()
        state.best_model_checkpoint = best
        if attachments.shards and ranks.largest([writes.has_lost_values])[0]:
            self._must_gather = True
            return self.save(stock, best)
        attachments.start()
        if is_awaited:
            attachments.watch()
        if is_awaited and not is_in_place:
            attachments.move_out_now([item])
        return attachments

    def _without_a_gather(
        self, attachments: Attachments, writes: _Writes, stack: ExitStack
    ) -> None:
        """Gives the host stand-ins for a sharded model's tensors, which each rank then fills in."""
        trainer, shards = self._trainer, attachments.shards
        is_loaded_sharded = vars(trainer).get("is_distributed_loading_by_transformers")
        if not any(map(is_dtensor, trainer.model.parameters())):
            return
        weights = trainer.model.state_dict()
        slots = inner_optimizer_of(trainer).state_dict()
        tensors = [value for _, value in walk([weights, slots]) if isinstance(value, torch.Tensor)]
        if (
            self._must_gather
            or self._writer.ranks.largest([not all(map(shards.can_fill, tensors))])[0]
        ):
            if is_loaded_sharded:  # The host would save rank 0's shard of the optimizer.
                stack.enter_context(replaced(trainer.args, "save_only_model", True))
            return
        keys = wrappers.plain_keys(trainer.model, weights)
        weights = shards.with_stand_ins(dict(zip(keys, weights.values(), strict=True)))
        if not is_loaded_sharded:
            from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

            slots = get_optimizer_state_dict(trainer.model, inner_optimizer_of(trainer))
        slots = shards.with_stand_ins(slots)
        writes.expect(weights)

        def save_model(folder: str, **_: Any) -> None:
            with replaced(getattr(trainer.model, "config", trainer), "distributed_config", None):
                if trainer.args.should_save:
                    trainer._save(folder, state_dict=dict(weights))

        def save_optimizer(folder: str) -> None:
            files = {"optimizer.pt": slots}
            if not is_loaded_sharded:  # These are what Accelerate resumes FSDP from.
                files = {"optimizer.bin": slots, "pytorch_model_fsdp.bin": weights}
            files["scheduler.pt"] = trainer.lr_scheduler.state_dict()
            for name, value in files.items() if trainer.args.should_save else ():
                torch.save(value, os.path.join(folder, name))

        stack.enter_context(replaced(trainer, "save_model", save_model))
        stack.enter_context(replaced(trainer, "_save_optimizer_and_scheduler", save_optimizer))


def _with(state: Any, best: str | None, stock: Callable[[str], None], path: str) -> None:
    """The host has looked for its best checkpoint in the wrong place, or among our extras."""
    state.best_model_checkpoint = best
    with replaced(state, "stateful_callbacks", without_credentials(state.stateful_callbacks)):
        stock(path)


def _is_known(function: object) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] in _KNOWN


def _saves_as_known(trainer: Any) -> bool:
    owners = (kind for kind in type(trainer).__mro__ if not _is_known(kind))
    overridden = (name for kind in owners for name in vars(kind))
    methods = [getattr(trainer.model, "save_pretrained", _with), type(trainer)._save_checkpoint]
    is_changed = any(name.lstrip("_").startswith(("save", "get_output")) for name in overridden)
    return not is_changed and all(map(_is_known, methods))


def _looks_at_saves(callback: Any) -> bool:
    if getattr(callback.on_save, "__func__", None) is TrainerCallback.on_save:
        return False
    is_hosts = _is_known(callback.on_save) and type(callback).__name__ in _UPLOADS
    return bool(_UPLOADS[type(callback).__name__](callback)) if is_hosts else True


class _Writes:
    """Takes this thread's writes of tensors below `base`. It writes at once unless it `defers`."""

    def __init__(self, attachments: Attachments, base: Path, args: Any, *, defers: bool) -> None:
        self._attachments, self._base, self._defers = attachments, base, defers
        self._args, self._public_args = args, without_tokens(args)
        self._thread = threading.current_thread()
        self._expected: set[int] | None = None
        self.has_lost_values = False
        """Whether the host has copied a stand-in, or written one by other means."""

    def expect(self, weights: dict[str, Any]) -> None:
        """Notes the weights that the host is given, where some are stand-ins."""
        tensors = (value for value in weights.values() if isinstance(value, torch.Tensor))
        self._expected = {_address(t) for value in tensors for t in subclasses.local_tensors(value)}

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        """Within the block, the two functions lead here, under each name that they have."""
        with ExitStack() as stack:
            stack.enter_context(wrapping(torch, "save", self._torch_save))
            for module, name in _names_of_save_file(len(sys.modules)):
                stack.enter_context(wrapping(module, name, self._save_file))
            if hasattr(modeling_utils, "revert_weight_conversion"):  # Transformers 5 and later.
                convert = wrapping(modeling_utils, "revert_weight_conversion", self._convert)
                stack.enter_context(convert)
            yield

    def _convert(self, stock: Any, *arguments: Any, **keywords: Any) -> Any:
        """The host copies a fused tensor to split it, as for experts, which would double it."""
        with Origins() as origins:
            weights = stock(*arguments, **keywords)
        return {key: origins.traced(value) for key, value in weights.items()}

    def _name_of(self, file: object) -> str | None:
        if threading.current_thread() is self._thread and isinstance(file, str | os.PathLike):
            path = Path(file).absolute()
            if path.is_relative_to(self._base / self._attachments.items[0]):
                return path.relative_to(self._base).as_posix()
        return None

    def _torch_save(self, stock: Any, obj: Any, f: Any, *rest: Any, **keywords: Any) -> None:
        if obj is self._args:
            return stock(self._public_args, f, *rest, **keywords)  # type: ignore[no-any-return]
        name, is_sharded = (
            None if rest or keywords else self._name_of(f),
            self._expected is not None,
        )
        if name and (self._defers or is_sharded):
            image = torch_image(obj) or []
            size = sum(span.tensor.nbytes for span in image if not span.is_literal)
            if size >= _LEAST_DEFERRED_BYTES or self._attachments.shards.holes_in(image)[1]:
                return self._attachments.add(name, image)
            self.has_lost_values |= is_sharded and not image
        stock(obj, f, *rest, **keywords)
        if name:
            self._attachments.note_written(name, spans_in_torch_file(os.fspath(f), obj))
        return None

    def _save_file(self, stock: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
        name = self._name_of(filename)
        image = safetensors_image(tensors, metadata) if name else None
        if self._expected is not None and name:
            found = {_address(span.tensor) for span in image or () if not span.is_literal}
            self.has_lost_values |= not (image and found <= self._expected)
        if name and image and (self._defers or self._expected is not None):
            return self._attachments.add(name, image)
        stock(tensors, filename, metadata=metadata)
        if name and image:
            self._attachments.note_written(name, _as_written(filename, tensors))
        return None


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _as_written(file: str, tensors: dict[str, torch.Tensor]) -> list[Span]:
    with open(file, "rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(length))
    starts = ((8 + length + header[key]["data_offsets"][0], t) for key, t in tensors.items())
    return [Span(start, tensor.detach()) for start, tensor in starts if tensor.numel()]


@functools.lru_cache(maxsize=1)
def _names_of_save_file(_modules: int) -> list[tuple[Any, str]]:
    """The libraries import it under several names. They are looked for again after an import."""
    packages = *_KNOWN, "safetensors"
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in packages]
    held = ((m, name) for m in modules for name, v in list(vars(m).items()) if v is _save_file)
    return [(module, name) for module, name in held if module.__name__ != __name__]
