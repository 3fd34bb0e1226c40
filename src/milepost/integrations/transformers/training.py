"""Follows one run of Transformers' loop: where it stands, and when and what it saves.

The host works its place in the data out from the step in a checkpoint, which a stream or a short
epoch defeats. So it is first given the step that leads it to the right place, and the true one as
the training begins. That works alike for every version's loop, whole or in parts.
"""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers.trainer
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

import milepost as mp
from milepost.checkpoint import Attachments
from milepost.data.adapter import Method, ResumableLoader
from milepost.data.jumps import Jumps
from milepost.data.workers import shield_workers
from milepost.device import cuda
from milepost.integrations import common
from milepost.integrations.common import Options, replaced, users_own, wrapping
from milepost.integrations.transformers import resumption, trainer_state
from milepost.integrations.transformers.host_saving import HostSaving, item_of
from milepost.integrations.transformers.live_state import (
    FrozenBase,
    SubclassAttributes,
    is_left_to_the_host,
    live_parts,
)
from milepost.integrations.transformers.resumption import LOADERS, Resumption
from milepost.integrations.transformers.trainer_state import LogHistory, Position
from milepost.lifecycle.life_cycle import numbers_in

Stock = Callable[..., Any]

_WRAPPED = (
    *("get_train_dataloader", "get_eval_dataloader", "get_batch_samples"),
    *("set_initial_training_values", "_load_callback_state", "_load_rng_state"),
    *("_maybe_log_save_evaluate", "_save_checkpoint", "_load_best_model"),
)
"""The trainer's methods that `Training` has one of the same name for."""
_TESTED = "transformers 5.27"


class Training:
    """Tells a life cycle where the host's steps end, until `stack` closes.

    A method that has a host's name takes the host's own as `stock`. One named `on_…` is called
    after all the trainer's callbacks, so it sees what they have decided.
    """

    def __init__(
        self, trainer: Any, options: Options, request: Any, stack: ExitStack, *, is_retry: bool
    ) -> None:
        common.require_attributes(trainer, (*_WRAPPED, "_get_output_dir"), tested=_TESTED)
        args = trainer.args
        self._trainer, self._options, self._stack = trainer, options, stack
        self._directory = Path(args.output_dir).resolve()
        self._limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        self._named = None if isinstance(request, bool) else request

        def may_start_over() -> bool:
            has_any = common.has_files_like(self._directory, "*/trainer_state.json")
            return bool(self._named) or not has_any

        keep, rotating = mp.Keep(last=self._limit), [self] if options.keep is None else []
        cycle = options.open(self, self._directory, keep, rotating, may_start_over)
        self._cycle, self._writer = stack.enter_context(cycle), cycle.writer
        if options.keep is None and self._writer.owner:
            self._writer.owner.count_pins_as_last()  # The host counts the best towards its limit.
        # Saves before the first evaluation lack its metrics, and say nothing of their names.
        self._writer.checks_metric = args.eval_strategy == "no"
        self._host = HostSaving(trainer, self._writer, partial(common.note_unsealed, cycle))
        self._resumed = Resumption(trainer, cycle, request, is_retry=is_retry)
        self._history, self._position = LogHistory(), Position()
        self._scores: dict[str, float] = {}
        self._skipped_steps: int | None = None
        """The steps done of the epoch that is resumed, until that has begun."""
        self._attachments: Attachments | None = None
        """The host's folder, from its writing until the save that follows."""
        self._host_seconds, self._batches_used = 0.0, 0
        self._asked_step: int | None = None
        """The last one that the host has chosen to save. Only such a step can be the best."""
        self._unlogged = 0.0
        """The saved part of the loss that is logged next, until the host's sum has it."""
        self._loss: Any = None
        self._is_at_a_steps_end = self._is_extra_save = self._has_no_batches_left = False
        self._is_warm = self._was_stopping = self._has_checked_metric = self._is_finished = False

    def run(self, stock: Stock, batch_size: int | None, given: dict[str, Any]) -> Any:
        """Runs the host's `_inner_training_loop`, with the keywords that `train` has `given` it."""
        trainer, resumed, enter = self._trainer, self._resumed, self._stack.enter_context
        folder = None
        if resumed.is_loaded_by_the_host:
            folder = resumed.path
            if not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
                trainer._load_from_checkpoint(folder)
        elif resumed.checkpoint:
            folder = self._folder_with_no_files()
        if resumed.checkpoint and trainer.args.auto_find_batch_size and batch_size:
            batch_size = min(batch_size, resumed.saved["trainer"].get("batch_size", batch_size))
        for name in _WRAPPED:
            enter(wrapping(trainer, name, getattr(self, name)))
        enter(wrapping(trainer.callback_handler, "call_event", self._call_event))
        if folder:
            enter(replaced(trainer.args, "eval_on_start", False))  # It would use up patience.
            enter(replaced(trainer, "get_resumed_dataloader", _as_it_is))
            # Some libraries run a copy of the host's loop, in a module of their own.
            for module in {transformers.trainer, sys.modules.get(stock.__module__)} - {None}:
                enter(replaced(module, "skip_first_batches", _as_it_is))
        output = stock(batch_size, **given | {"resume_from_checkpoint": folder})
        self._finish()
        output.metrics["train_loss"] = self._mean_loss
        return output._replace(training_loss=self._mean_loss)

    def _folder_with_no_files(self) -> str:
        """Milepost restores by itself, but the host resumes only if it is given a folder."""
        trainer, folder = self._trainer, self._stack.enter_context(tempfile.TemporaryDirectory())
        state = {
            key: vars(trainer.args)[key] for key in ("logging_steps", "eval_steps", "save_steps")
        }
        state["train_batch_size"] = trainer.args.train_batch_size
        Path(folder, "trainer_state.json").write_text(json.dumps(state))

        def unless_empty(stock: Stock, path: str, *rest: Any, **keywords: Any) -> Any:
            return None if path == folder else stock(path, *rest, **keywords)

        for name in LOADERS:
            self._stack.enter_context(wrapping(trainer, name, unless_empty))
        return folder

    # The data

    def get_train_dataloader(self, stock: Stock) -> Any:
        """Makes the training's loader resumable. It is Accelerate's, around a torch DataLoader."""
        loader = stock()
        inner: Any = getattr(loader, "base_dataloader", None)
        if inner is not None:
            inner = self._resumable(inner.loader if isinstance(inner, ResumableLoader) else inner)
            loader.base_dataloader = inner
        # Only in a shard is each batch of the inner loader one of the outer.
        self._loader = loader if type(loader) is DataLoaderShard else self._resumable(loader)
        self._batches: Any = inner if self._loader is loader else self._loader
        self._data = {"data": (self._batches if inner is None else inner).loader}
        is_dealt_out = isinstance(loader, DataLoaderDispatcher) and not loader.split_batches
        ratio = self._trainer.accelerator.num_processes if is_dealt_out else 1
        if inner is not None and not getattr(loader, "submesh_tp", None):
            self._batches.jumps = inner.jumps = Jumps.of(inner.loader, ratio)
        return self._loader

    def get_eval_dataloader(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        loader = stock(*arguments, **keywords)
        inner = getattr(loader, "base_dataloader", loader)
        shield_workers(inner)
        # Workers that stay are seeded at their first evaluation, which a resume would move.
        if getattr(inner, "persistent_workers", False):
            vars(inner)["persistent_workers"] = False
        return loader

    def get_batch_samples(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        if self._has_no_batches_left:
            return [], None
        batches, items = stock(*arguments, **keywords)
        if self._batches.awaits_its_resume:
            raise common.unknown_host("the way that its loop skips batches", "changed", _TESTED)
        for batch in batches:
            self._cycle.exactness.note_batch(batch)
        self._batches_used += len(batches)
        return batches, items

    def _resumable(self, loader: Any) -> ResumableLoader:
        """Accelerate reads a batch ahead, so a loader's own state would be past the saved step."""
        accumulation = self._trainer.args.gradient_accumulation_steps
        return ResumableLoader(loader, [Method.SKIP], accumulation, reads_ahead=True)

    # Resuming

    def set_initial_training_values(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        values = stock(*arguments, **keywords)
        self._epochs, self._steps_per_epoch, *_, max_steps = values
        self._max_steps = max_steps
        self._resumed.locate(self._steps_per_epoch if has_length(self._loader) else None, max_steps)
        return values

    def _load_callback_state(self, _stock: Stock) -> None:
        """The host calls it between reading its state and working out where to resume."""
        trainer, resumed = self._trainer, self._resumed
        state, args = trainer.state, trainer.args
        assert resumed.position
        self._position = resumed.position
        epoch, steps = resumed.position.resume_point()
        if resumed.is_over and resumed.position.is_closed:
            epoch, steps = self._epochs, 0
        self._skipped_steps = steps = 0 if args.ignore_data_skip and not resumed.is_over else steps
        # An epoch whose steps are all done is entered too, for what follows its last one.
        state.global_step = epoch * self._steps_per_epoch + min(steps, self._steps_per_epoch - 1)
        holders = [*trainer.callback_handler.callbacks, trainer.control]
        fresh = type(state)(
            stateful_callbacks=[c for c in holders if isinstance(c, ExportableState)]
        )
        state.stateful_callbacks = fresh.stateful_callbacks | state.stateful_callbacks
        state.train_batch_size = trainer._train_batch_size
        state.compute_steps(args, self._max_steps)

    def _load_rng_state(self, stock: Stock, folder: str) -> None:
        if self._resumed.stock_folder:
            stock(folder)

    def _call_event(self, stock: Stock, event: str, *arguments: Any, **keywords: Any) -> Any:
        if event == "on_train_begin":
            self._restore()
        elif event == "on_epoch_end" and self._has_no_batches_left:
            # The host takes an epoch without a batch for one without data, and would stop.
            self._trainer.control.should_training_stop = self._resumed.is_over
        elif event == "on_log" and "train_runtime" in keywords["logs"]:
            self._finish()
            for logs in (keywords["logs"], self._trainer.state.log_history[-1]):
                logs["train_loss"] = self._mean_loss
        control = stock(event, *arguments, **keywords)
        if follow := getattr(self, event, None):
            follow(control, **keywords)
        return control

    def _restore(self) -> None:
        trainer, cycle, resumed = self._trainer, self._cycle, self._resumed
        exactness, is_sized = cycle.exactness, has_length(self._loader)
        self._stack.enter_context(cuda.resumable_rnn_dropout(trainer.model))
        self._settings = resumption.run_settings(
            trainer, self._steps_per_epoch if is_sized else None
        )
        is_as_built = not resumed.is_loaded_by_the_host
        exactness.note_build(live_parts(trainer), self._max_steps, is_as_built=is_as_built)
        exactness.note_data({} if trainer.args.auto_find_batch_size else self._data)
        if is_sized:
            exactness.batches_left = lambda: self._steps_per_epoch - self._position.steps
        self._base = FrozenBase(
            torch.nn.Module() if is_left_to_the_host(trainer) else trainer.model
        )
        if resumed.position and self._skipped_steps is None:
            raise common.unknown_host("the way that its loop resumes", "changed", _TESTED)
        resumed.restore(self._settings, self._base, is_sized)
        cycle.attempt.facts = {"steps": self._max_steps}
        cycle.continue_from(resumed.step, is_fresh=resumed.position is None)
        if resumed.position is None:
            if live_parts(trainer):
                cycle.plan_rehearsal(live_parts(trainer))
            return
        trainer._globalstep_last_logged = trainer._initial_global_step = resumed.step
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        if saved := resumed.saved.get("trainer"):
            self._asked_step, self._unlogged = saved.get("asked_step"), saved["loss"]["unlogged"]
            trainer._total_loss_scalar = saved["loss"]["logged"]
            trainer._globalstep_last_logged = saved["loss"]["last_logged_step"]
            self._stack.enter_context(wrapping(trainer, "training_step", self._training_step))
        self._writer.pin(self._pinned())
        common.move_newest_out(self._writer)

    def _training_step(self, stock: Stock, *arguments: Any, **keywords: Any) -> Any:
        """The host's sum of losses may be a local variable, which begins with what this returns."""
        loss, unlogged, self._unlogged = stock(*arguments, **keywords), self._unlogged, 0.0
        return loss.float() + unlogged if unlogged else loss

    def on_train_begin(self, control: Any, **_: Any) -> None:
        # What the callbacks have just set up belongs to this process, and so counts as built.
        trainer, args, exactness = self._trainer, self._trainer.args, self._cycle.exactness
        others = users_own([trainer, *trainer.callback_handler.callbacks])
        self._attributes = SubclassAttributes(trainer)
        parts = live_parts(trainer) or {"model": trainer.model}
        exactness.follow(parts, self._data, others, may_accumulate=False)
        self._resumed.revert_event("on_train_begin", self._attributes)
        checkpointing = vars(args).get(
            "activation_checkpointing", vars(args).get("gradient_checkpointing")
        )
        setup = args.torch_compile, checkpointing, args.ignore_data_skip
        exactness.begin_steps(self._resumed.checkpoint, setup, has_changes=self._resumed.is_inexact)
        self._cycle.listen()
        self._cycle.begin_step()

    def on_epoch_begin(self, control: Any, **_: Any) -> None:
        steps, self._skipped_steps, resumed = self._skipped_steps, None, self._resumed
        self._has_no_batches_left, self._batches_used, position = False, 0, self._position
        if not steps:
            self._position = Position(position.resume_point()[0])
            if steps == 0:
                self._batches.resume_at(resumed.saved.get("data"), 0)
            return
        resumed.revert_event("on_epoch_begin", self._attributes)
        position.is_closed = position.was_left = False
        control.should_training_stop = resumed.is_over
        is_done = resumed.is_over or position.is_cut_short or steps >= self._steps_per_epoch
        control.should_epoch_stop = self._has_no_batches_left = is_done
        self._batches_used = steps * self._trainer.args.gradient_accumulation_steps
        self._batches.resume_at(resumed.saved.get("data"), 0 if is_done else self._batches_used)
        if self._batches.jumps and not is_done:
            self._batches.jumps.target = resumed.saved.get("data", {}).get("jump")

    # Following the loop

    def on_step_begin(self, control: Any, **_: Any) -> None:
        self._cycle.stopwatch.switch("steps")

    def on_prediction_step(self, control: Any, **_: Any) -> None:
        self._cycle.stopwatch.note_progress()

    def on_step_end(self, control: Any, **_: Any) -> None:
        self._position.steps += 1
        self._scores = {}
        self._was_stopping = control.should_training_stop

    def on_epoch_end(self, control: Any, **_: Any) -> None:
        position = self._position
        has_steps_left = position.steps < self._steps_per_epoch and not position.is_cut_short
        position.is_closed = True
        position.was_left = control.should_training_stop and has_steps_left
        self._was_stopping = control.should_training_stop

    def on_evaluate(self, control: Any, **_: Any) -> None:
        self._cycle.stopwatch.board.evaluations_done += 1
        if control.should_training_stop and not self._was_stopping:
            self._position.has_stopped_early = True

    def on_log(self, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if not self._is_finished:
            numbers = trainer_state.without_timings(numbers_in(logs))
            self._scores |= {
                k: v for k, v in numbers.items() if k == "loss" or k.startswith("eval_")
            }
            self._cycle.log_metrics(self._trainer.state.global_step, numbers)

    # Saving

    def _maybe_log_save_evaluate(
        self, stock: Stock, loss: Any, *rest: Any, **keywords: Any
    ) -> None:
        """Saves once the host has logged, evaluated and told its callbacks, which may all draw."""
        trainer, cycle, position = self._trainer, self._cycle, self._position
        step, evaluates = trainer.state.global_step, trainer.control.should_evaluate
        if self._unlogged:
            loss += self._unlogged
        self._loss, self._unlogged, self._is_at_a_steps_end = loss, 0.0, True
        cycle.end_step(step)
        try:
            with cycle.stopwatch.doing("evaluating" if evaluates else "steps"):
                stock(loss, *rest, **keywords)
            position.is_cut_short |= trainer.control.should_epoch_stop and not position.is_closed
            self._save_if_due(step)
        except BaseException:
            if self._attachments and trainer.args.world_size == 1:  # `on_save` has raised.
                self._save()
            raise
        finally:
            self._is_at_a_steps_end = False
        if evaluates and not self._has_checked_metric:
            self._has_checked_metric = True
            self._options.check_metric(self._writer, {"loss", *self._scores})
        cycle.begin_step()

    def _save_if_due(self, step: int) -> None:
        trainer, cycle = self._trainer, self._cycle
        if not self._is_warm:  # Only now does the optimizer have its state.
            self._is_warm = True
            if parts := live_parts(trainer):
                cycle.rehearse(parts)
                common.warm(cycle, parts, with_frozen=not self._base.identity)
        stop_signal = cycle.stop_signal()
        is_due = self._options.every and self._is_due(step)
        if (is_due or stop_signal) and not self._attachments:
            self._save_unasked(for_signal=bool(stop_signal))
        if self._attachments:
            self._save(for_signal=bool(stop_signal))
        if stop_signal:
            # With this setting, the handler is the host's, which would only save again.
            is_hosts = (
                vars(trainer.args).get("enable_jit_checkpoint") and stop_signal == signal.SIGTERM
            )
            cycle.stop(stop_signal, passes_on=not is_hosts)

    def _is_due(self, step: int) -> bool:
        if not self._position.is_closed:
            return self._cycle.schedule.is_due(step)
        return bool(self._trainer.control.should_training_stop) and self._writer.last_step != step

    def _save_unasked(self, *, for_signal: bool) -> None:
        """Has the host save where it wouldn't. Timing may decide that, so all else must stay."""
        trainer, args, generators = self._trainer, self._trainer.args, mp.RNG().state_dict()
        # A save for a signal is there to be resumed.
        with (
            replaced(args, "save_only_model", args.save_only_model and not for_signal),
            replaced(self, "_is_extra_save", True),
        ):
            trainer._save_checkpoint(trainer.model_wrapped, None)
        trainer.callback_handler.on_save(args, trainer.state, trainer.control)
        mp.RNG().load_state_dict(generators)

    def _save_checkpoint(self, stock: Stock, *arguments: Any, **keywords: Any) -> None:
        state, started = self._trainer.state, time.monotonic()
        if not self._is_at_a_steps_end:  # A callback asks in mid-step, where nothing can resume.
            self._cycle.wait()
            common.note_unsealed(self._cycle, state.global_step)
            if owner := self._writer.owner:
                owner.take_back(item_of(state.global_step))
            with replaced(self._trainer.args, "save_total_limit", None):
                stock(*arguments, **keywords)
            return
        best = state.best_model_checkpoint
        if not self._is_extra_save:
            if state.best_global_step and state.best_global_step in (
                state.global_step,
                self._asked_step,
            ):
                best = os.path.join(self._trainer.args.output_dir, item_of(state.best_global_step))
            self._asked_step = state.global_step
        with self._cycle.saving():
            self._attachments = self._host.save(partial(stock, *arguments, **keywords), best)
        self._host_seconds = time.monotonic() - started

    def _save(self, *, for_signal: bool = False) -> None:
        attachments, self._attachments = self._attachments, None
        assert attachments
        with self._cycle.saving():
            attachments.omitted = dict(self._base.omitted(self._cycle.ranks))
        state = self._state(is_whole=for_signal or not self._trainer.args.save_only_model)
        step = self._trainer.state.global_step
        common.pin_and_save(
            self._cycle, self._pinned(), step, state, self._scores, self._host_seconds
        )

    def after_save(self, step: int, _checkpoint: mp.Checkpoint) -> None:
        """On the writer's thread, rotates the stock trainer's folders, which retention leaves."""
        if not (self._limit and (owner := self._writer.owner)):
            return
        steps = (resumption.step_of_folder(p, self._directory) for p in self._directory.iterdir())
        earlier = sorted(other for other in steps if other is not None and other <= step)
        places = self._trainer.state.best_model_checkpoint, self._named
        spared = {resumption.step_of_folder(place, self._directory) for place in places}
        for old in {*earlier[: -self._limit]} - spared - {save.step for save in owner.saves()}:
            if (folder := self._directory / item_of(old)).joinpath("trainer_state.json").exists():
                shutil.rmtree(folder, ignore_errors=True)

    def _pinned(self) -> set[int]:
        """The best checkpoint, and one that the host will take for that at its next save."""
        state = self._trainer.state
        best = resumption.step_of_folder(state.best_model_checkpoint, self._directory)
        coming = self._asked_step if state.best_global_step == self._asked_step else None
        return {step for step in (best, coming) if step is not None}

    def _state(self, *, is_whole: bool) -> dict[str, Any]:
        trainer = self._trainer
        parts = {k: v for k, v in live_parts(trainer).items() if is_whole or k == "model"}
        attributes = self._attributes.changed() if is_whole else {}
        parts["trainer"] = {
            "counters": trainer_state.counters_of(trainer, self._directory),
            "position": dataclasses.asdict(self._position),
            "loss": {
                "unlogged": self._loss.item(),
                "logged": trainer._total_loss_scalar,
                "last_logged_step": trainer._globalstep_last_logged,
                "first_step": self._resumed.first_step,
            },
            "callbacks": trainer_state.callback_states(trainer),
            "origin": self._resumed.began_at,
            "settings": self._settings,
            "asked_step": self._asked_step,
            "batch_size": trainer._train_batch_size,
            "base": self._base.identity,
            "attributes": list(attributes),
        }
        parts["history"] = {"json": self._history.encode(trainer.state.log_history)}
        if is_whole:
            jump = self._batches.jumps and self._batches.jumps.note_for(self._batches_used)
            parts["data"] = self._batches.position() | ({"jump": jump} if jump else {})
        return parts | ({"attributes": attributes} if attributes else {})

    # Ending

    def _finish(self) -> None:
        """Comes before the host loads its best checkpoint, and at a limit of 1 deletes the rest."""
        if self._is_finished:
            return
        trainer, self._is_finished = self._trainer, True
        # The host divides by this call's steps or by all, and ours has been summed from the first.
        steps = max(trainer.state.global_step - self._resumed.first_step, 1)
        self._mean_loss = (trainer._total_loss_scalar + self._unlogged) / steps
        self._cycle.log_metrics(trainer.state.global_step, {"train_loss": self._mean_loss})
        self._cycle.wait()
        self._cycle.end_steps()
        self._stack.enter_context(replaced(trainer.args, "save_total_limit", None))
        best, owner = self._pinned(), self._writer.owner
        if owner and best and self._limit == 1 and self._options.keep is None:
            # The last one stays, out of sight, to show that the run is over.
            for save in (save for save in owner.saves() if save.step not in best):
                owner.take_back(item_of(save.step))

    def _load_best_model(self, stock: Stock) -> None:
        trainer, best = self._trainer, self._trainer.state.best_model_checkpoint
        self._cycle.wait()  # Before version 5, the host comes here ahead of `_finish`.
        if resumption.is_missing(best):
            raise mp.MilepostError(
                f"The training has ended, but its best checkpoint, {best}, has gone. Put it back, "
                "or set load_best_model_at_end=False to get the last weights."
            )
        own = resumption.open_own(best)
        is_native = bool(own and "model" in own.parts)
        has_files = not own or own.manifest.is_hosted
        if has_files and (not is_native or resumption.is_overridden(trainer, "_load_best_model")):
            stock()
        if own and is_native:
            own.restore({"model": trainer.model})
        elif not own:
            resumption.load_as_pretrained(trainer, best)


def _as_it_is(loader: Any, *_: Any, **__: Any) -> Any:
    """Stands in for the host's skipping of batches, since the loader knows where to resume."""
    return loader
