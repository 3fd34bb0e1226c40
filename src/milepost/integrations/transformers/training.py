"""Follows one call of Transformers' `train`: where its loop stands, and when and what it saves."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate.data_loader import DataLoaderShard
from transformers import TrainerCallback
from transformers.trainer_utils import has_length

import milepost as mp
from milepost.checkpoint import folder_name, last_finite_steps, step_of
from milepost.data.adapter import Method, ResumableLoader
from milepost.device import cuda
from milepost.integrations.common import Options, pin_and_save, users_own
from milepost.integrations.transformers import trainer_state
from milepost.integrations.transformers.resumption import (
    Resumption,
    StartingPoint,
    live_parts,
    run_settings,
)
from milepost.integrations.transformers.trainer_state import LogHistory, Position
from milepost.lifecycle.life_cycle import numbers_in


class Training(TrainerCallback):
    """Tells a life cycle where the host's steps end, until `stack` closes.

    It is the trainer's last callback, so it sees what all the others have decided. `request` is the
    caller's `resume_from_checkpoint`.
    """

    def __init__(self, trainer: Any, options: Options, request: Any, stack: ExitStack) -> None:
        args = trainer.args
        self._trainer, self._options, self._stack = trainer, options, stack
        self._directory = Path(args.output_dir).resolve()
        self._limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        cycle = options.open(self, self._directory, mp.Keep(last=self._limit))
        self._cycle, self._writer = stack.enter_context(cycle), cycle.writer
        # Saves before the first evaluation lack its metrics, and say nothing of their names.
        self._writer.checks_metric = args.eval_strategy == "no"
        self._has_checked_metric = False
        self.starting_point = StartingPoint(self._directory, request)
        self._history = LogHistory()
        self._position = Position()
        self._scores: dict[str, float] = {}
        self._skipped_steps: int | None = None
        """The steps done of the epoch that is resumed, until that has begun."""
        self._is_save_wanted = self._is_warm = self._was_stopping = False
        trainer.add_callback(self)
        stack.callback(trainer.remove_callback, self)
        stack.callback(setattr, args, "eval_on_start", args.eval_on_start)

    def wrap_loader(self, loader: Any) -> None:
        """Makes the training's loader resumable. It is Accelerate's, around a torch DataLoader."""
        inner: Any = getattr(loader, "base_dataloader", None)
        if inner is not None:
            inner = inner.loader if isinstance(inner, ResumableLoader) else inner
            inner = self._resumable(inner)
            loader.base_dataloader = inner
        # Only in a shard is each batch of the inner loader one of the outer.
        self.loader = loader if type(loader) is DataLoaderShard else self._resumable(loader)
        self._batches: Any = inner if self.loader is loader else self.loader
        self._data = {"data": (self._batches if inner is None else inner).loader}

    def resume(self, steps_per_epoch: int) -> tuple[int, int]:
        """Restores the trainer, and returns the first epoch and the batches to skip in it."""
        trainer, args, self._steps_per_epoch = self._trainer, self._trainer.args, steps_per_epoch
        self._stack.enter_context(cuda.resumable_rnn_dropout(trainer.model))
        self._settings = run_settings(trainer, steps_per_epoch if has_length(self.loader) else None)
        exactness, is_as_built = self._cycle.exactness, not self.starting_point.stock_folder
        exactness.note_build(live_parts(trainer), trainer.state.max_steps, is_as_built=is_as_built)
        exactness.note_data(self._data)
        if has_length(self.loader):
            exactness.batches_left = lambda: steps_per_epoch - self._position.steps
        self.resumption = resumed = Resumption(
            trainer, self._cycle, self.starting_point, self._settings
        )
        self._cycle.attempt.facts = {"steps": trainer.state.max_steps}
        self._cycle.continue_from(trainer.state.global_step, is_fresh=resumed.position is None)
        if resumed.position is None:
            self._cycle.plan_rehearsal(live_parts(trainer))
            return 0, 0
        self._position = resumed.position
        args.eval_on_start = False  # It would count against early stopping's patience.
        self._writer.pin(self._best_step())
        if resumed.is_over and resumed.position.is_closed:
            return trainer.state.num_train_epochs, 0
        epoch, steps = resumed.position.resume_point()
        self._skipped_steps = steps = 0 if args.ignore_data_skip and not resumed.is_over else steps
        return epoch, steps * args.gradient_accumulation_steps

    def begin_epoch(self, epoch: int) -> int:
        """Positions the data for this epoch, and returns how many batches count as done."""
        steps, self._skipped_steps, resumed = self._skipped_steps, None, self.resumption
        if not steps:
            self._position = Position(epoch)
            if steps == 0:
                self._batches.resume_at(resumed.saved.get("data"), 0)
            return 0
        resumed.revert_event("on_epoch_begin")
        position = self._position
        position.is_closed = position.was_left = False
        self._trainer.control.should_training_stop = resumed.is_over
        has_none_left = resumed.is_over or position.is_cut_short or steps >= self._steps_per_epoch
        accumulation: int = self._trainer.args.gradient_accumulation_steps
        done = 0 if has_none_left else steps * accumulation
        self._batches.resume_at(resumed.saved.get("data"), done)
        return done or self._steps_per_epoch * accumulation

    def note_batches(self, batches: list[Any]) -> None:
        """Takes the batches of the next step."""
        for batch in batches:
            self._cycle.exactness.note_batch(batch)

    def request_save(self) -> None:
        """Stands in for the host's save, which follows once the step is over.

        Only such saves can be the best, or timing would decide which model that is.
        """
        self._is_save_wanted = True
        state = self._trainer.state
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(self._directory / folder_name(state.global_step))

    @contextmanager
    def saving_after(self) -> Iterator[None]:
        """Saves once the host has logged, evaluated and told its callbacks, which may all draw."""
        cycle, step = self._cycle, self._trainer.state.global_step
        evaluates = self._trainer.control.should_evaluate
        cycle.end_step(step)
        try:
            with cycle.stopwatch.doing("evaluating" if evaluates else "steps"):
                yield
        except BaseException:
            if self._is_save_wanted and self._trainer.args.world_size == 1:  # `on_save` raised.
                self._save()
            raise
        self._position.is_cut_short |= self._trainer.control.should_epoch_stop
        if not self._is_warm:  # Only now does the optimizer have its state.
            cycle.rehearse(live_parts(self._trainer))
            cycle.warm(self._state())
            self._is_warm = True
        stop_signal = cycle.stop_signal()
        is_due = self._options.every and self._is_due(step)
        if self._is_save_wanted or is_due or stop_signal or self._writer.needs_retake():
            self._save(for_signal=bool(stop_signal))
        if stop_signal:
            # With this setting, the handler is the host's, which would only save again.
            is_hosts = self._trainer.args.enable_jit_checkpoint and stop_signal == signal.SIGTERM
            cycle.stop(stop_signal, lambda: self._save(for_signal=True), passes_on=not is_hosts)
        if evaluates and not self._has_checked_metric:
            self._has_checked_metric = True
            self._options.check_metric(self._writer, {"loss", *self._scores})
        cycle.begin_step()

    def finish(self) -> None:
        """Returns once the last save is durable."""
        self._cycle.wait(self._save)
        self._cycle.end_steps()

    def apply_total_limit(self) -> None:
        """Deletes one more checkpoint if need be, as the host counts the best towards its limit.

        The last stays, to show that the run is over, and so does all that a sidecar may await.
        """
        limit, best = self._limit, self._best_step()
        has_followers = any(self._directory.glob(".milepost/followers/*.json"))
        if self._options.keep is None and limit and best is not None and not has_followers:
            found = mp.checkpoints(self._directory)
            others, good = [c for c in found if c.step != best], last_finite_steps(found)
            self._writer.retire(c for c in others[: -max(1, limit - 1)] if c.step not in good)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saved = self.resumption.saved
        self._trainer._milepost_start_loss_totals(saved["trainer"]["loss"] if saved else None)
        # What the callbacks have just set up belongs to this process, and so counts as built.
        trainer, exactness = self._trainer, self._cycle.exactness
        others = users_own([trainer, *trainer.callback_handler.callbacks])
        parts = live_parts(trainer) | {"rng": mp.RNG()}
        exactness.follow(parts, self._data, others, may_accumulate=False)
        self.resumption.revert_event("on_train_begin")
        setup = args.torch_compile, args.gradient_checkpointing, args.ignore_data_skip
        exactness.begin_steps(
            self.resumption.checkpoint, setup, has_changes=self.resumption.is_inexact
        )
        self._cycle.listen()
        self._cycle.begin_step()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._cycle.stopwatch.switch("steps")

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._cycle.stopwatch.note_progress()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._position.steps += 1
        self._scores = {}
        self._was_stopping = control.should_training_stop

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        position = self._position
        has_steps_left = position.steps < self._steps_per_epoch and not position.is_cut_short
        position.is_closed = True
        position.was_left = control.should_training_stop and has_steps_left
        self._was_stopping = control.should_training_stop

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._cycle.stopwatch.board.evaluations_done += 1
        if control.should_training_stop and not self._was_stopping:
            self._position.has_stopped_early = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        numbers = trainer_state.without_timings(numbers_in(logs))
        self._scores |= {k: v for k, v in numbers.items() if k == "loss" or k.startswith("eval_")}
        self._cycle.log_metrics(state.global_step, numbers)

    def _is_due(self, step: int) -> bool:
        if not self._position.is_closed:
            return self._cycle.schedule.is_due(step)
        return bool(self._trainer.control.should_training_stop) and self._writer.last_step != step

    def _save(self, *, for_signal: bool = False) -> None:
        self._is_save_wanted = False
        step, state = self._trainer.state.global_step, self._state(for_signal=for_signal)
        pin_and_save(self._cycle, self._best_step(), step, state, self._scores)

    def _resumable(self, loader: Any) -> ResumableLoader:
        """Accelerate reads a batch ahead, so a loader's own state would be past the saved step."""
        accumulation = self._trainer.args.gradient_accumulation_steps
        return ResumableLoader(loader, [Method.SKIP], accumulation, reads_ahead=True)

    def _best_step(self) -> int | None:
        best = Path(self._trainer.state.best_model_checkpoint or "")
        return step_of(best.name) if best.parent == self._directory else None

    def _state(self, *, for_signal: bool = False) -> dict[str, Any]:
        """A save for a signal is there to be resumed, so it overrules `save_only_model`."""
        trainer = self._trainer
        is_whole = for_signal or not trainer.args.save_only_model
        return (live_parts(trainer) if is_whole else {"model": trainer.model}) | {
            "trainer": {
                "counters": trainer_state.counters_of(trainer, str(self._directory)),
                "position": dataclasses.asdict(self._position),
                "loss": trainer._milepost_loss_totals()
                | {"first_step": self.resumption.first_step},
                "callbacks": trainer_state.callback_states(trainer),
                "origin": self.resumption.began_at,
                "settings": self._settings,
            },
            "history": {"json": self._history.encode(trainer.state.log_history)},
            "data": self._batches.position(),
            "rng": mp.RNG(),
        }
