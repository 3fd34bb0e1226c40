"""Saves one `fit`, at the points from which it can resume exactly.

Lightning saves from within its hooks, before a validation, a scheduler or another callback has had
its turn. Its files are of that moment. Milepost's save follows once the step is over, and stores
only what they lack, or what has changed since.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

import milepost as mp
from milepost.device import cuda
from milepost.integrations.common import (
    Options,
    has_files_like,
    pin_and_save,
    require_logged,
    users_own,
    warm,
)
from milepost.integrations.lightning import internals, resume_plan
from milepost.integrations.lightning.host_files import HostFiles
from milepost.integrations.lightning.state import contents, position
from milepost.lifecycle.life_cycle import numbers_in
from milepost.log import Logger

if TYPE_CHECKING:
    import lightning.pytorch as pl

logger = Logger(__name__)

_KEEP = mp.Keep(last=2)
"""Beside the named ones: the newest, and one to fall back on."""


class FitSaving:
    """Tells a life cycle where a fit's steps end, and what to save in `directory`."""

    def __init__(
        self, trainer: pl.Trainer, options: Options, directory: str, stack: ExitStack
    ) -> None:
        self._trainer, self._options, self.directory = trainer, options, directory
        self.files = HostFiles(trainer, directory)
        self.record: dict[str, Any] = {}
        """What each checkpoint says of the run."""

        def may_start_over() -> bool:
            savers = contents.savers_of(trainer)
            has_files = any(has_files_like(s.dirpath, f"*{s.FILE_EXTENSION}") for s in savers)
            return not has_files

        cycle = options.open(self, directory, _KEEP, [self.files], may_start_over)
        self.cycle = stack.enter_context(cycle)
        # Lightning would swallow a KeyboardInterrupt, and exit with 1.
        self._writer, cycle.ctrl_c = cycle.writer, mp.Interrupted
        self._writer.checks_metric = False  # Until `check_metrics`, some names aren't logged yet.
        if options.keep and options.keep.resumable:
            logger.notice(
                "Keep's resumable= frees nothing here, as a .ckpt file holds the weights and the "
                "optimizers together. A ModelCheckpoint with save_weights_only=True saves less."
            )
        self._is_warm = self._has_unsaved_work = self._has_checked_metrics = False
        self._step = 0
        self._validation: tuple[int, dict[str, Any]] = (-1, {})
        self.validation_keys: set[str] = set()
        """The metrics that stay in `callback_metrics`, but are of one step's weights alone."""
        self._before_validation: dict[str, Any] = {}

    def note_build(self) -> None:
        """Records the optimizers and schedules as they are built. A finder picks rates anew."""
        trainer = self._trainer
        length = *resume_plan.limits_of(trainer), trainer.world_size
        is_as_built = not resume_plan.has_finder(trainer)
        self.cycle.exactness.note_build(self._followed_parts(), length, is_as_built=is_as_built)

    def follow(self) -> None:
        """Follows the module, the loaders and the user's callbacks, as they are by now."""
        trainer, exactness = self._trainer, self.cycle.exactness
        others = users_own([trainer.datamodule, *internals.callbacks_of(trainer)])
        exactness.follow(self._followed_parts(), self.loaders(), others, may_accumulate=False)
        exactness.batches_left = self._batches_left

    def loaders(self) -> dict[str, Any]:
        """Returns the training's loaders by name."""
        found = internals.training_loaders(self._trainer).flattened
        return {f"data.{number}" if number else "data": one for number, one in enumerate(found)}

    def start(self, stack: ExitStack) -> None:
        """Begins the training, once all is restored. `stack` undoes what this sets up."""
        trainer, cycle = self._trainer, self.cycle
        self._step = trainer.global_step
        if trainer.is_global_zero and 0 < (steps := trainer.estimated_stepping_batches) < 2**63:
            cycle.attempt.facts = {"steps": int(steps)}
        cycle.continue_from(self._step, is_fresh=not self._step)
        # These let a module load what it wasn't built with.
        is_lenient = contents.has_hook(trainer, "on_load_checkpoint")
        is_lenient |= contents.is_left_to_the_host(trainer)
        if not (self._step or is_lenient) and trainer.lightning_module.strict_loading:
            cycle.plan_rehearsal(contents.live_parts(trainer))
        stack.enter_context(cuda.resumable_rnn_dropout(trainer.lightning_module))
        self._writer.pin(self._pinned())
        self.files.start(cycle, stack)
        internals.remove_sigterm_handler(trainer)
        cycle.listen()
        stack.callback(cycle.stop_listening)
        cycle.begin_step()

    def note_validation_start(self) -> None:
        """Remembers the metrics so far, to tell from them those that the validation logs."""
        self.cycle.stopwatch.switch("evaluating")
        self._before_validation = dict(self._trainer.callback_metrics)

    def note_validation_end(self) -> None:
        """Logs the validation's metrics, and keeps them as the scores of this step."""
        self.cycle.stopwatch.switch("steps")
        self.cycle.stopwatch.board.evaluations_done += 1
        trainer, before = self._trainer, self._before_validation
        fresh = {k: v for k, v in trainer.callback_metrics.items() if v is not before.get(k)}
        self._validation = (trainer.global_step, fresh)
        self.validation_keys |= fresh.keys()
        self.cycle.log_metrics(trainer.global_step, fresh)
        # An epoch may last for the whole run, so a slip of the pen isn't left to its end.
        metric = self._options.metric
        if metric and not self._has_checked_metrics and get_close_matches(metric, fresh, 1, 0.85):
            self._options.check_metric(self._writer, set(trainer.callback_metrics))

    def check_metrics(self) -> None:
        """At an epoch's end, refuses a name to rank by that isn't logged once all others are."""
        trainer = self._trainer
        if not trainer.limit_val_batches:  # A trial without validation keeps its metrics' names.
            return
        logged = trainer.strategy.broadcast(set(trainer.callback_metrics))
        awaits_validation = trainer.enable_validation and self._validation[0] < 0
        if not (self._has_checked_metrics or awaits_validation):
            self._has_checked_metrics = True
            self._options.check_metric(self._writer, logged)
        # Lightning refuses an unknown monitor itself, but only after a validation.
        for saver in () if trainer.enable_validation else contents.savers_of(trainer):
            was_due = saver.save_top_k and trainer.current_epoch >= (saver.every_n_epochs or 1)
            if was_due and saver.monitor not in (None, "epoch", "step"):
                require_logged("ModelCheckpoint monitors", saver.monitor, logged)

    def note_batch(self) -> None:
        """Ends a batch, and logs its metrics if Lightning's interval says so."""
        trainer, self._has_unsaved_work = self._trainer, True
        step, every = trainer.global_step, trainer.log_every_n_steps
        self.cycle.end_step(step)
        if every and step != self._step and not step % every:
            self.cycle.log_metrics(step, self._training_metrics())
        if not self._is_warm and step != self._step:
            # By now the optimizers have their state.
            self._is_warm = True
            self.cycle.rehearse(contents.live_parts(trainer))
            if not contents.is_left_to_the_host(trainer):
                warm(self.cycle, contents.live_parts(trainer))
        self.cycle.begin_step()

    def save_if_due(self, read_position: Any, *, is_accumulating: bool = False) -> None:
        """Saves for a new name, for `every` or for a stop signal, at which it then raises.

        The last two wait for the optimizer's step, while a name is for these very weights.
        """
        step, stop = self._trainer.global_step, 0
        is_due = self.files.have_changed
        if not is_accumulating:
            if step != self._step and self._options.every:
                is_due |= self.cycle.schedule.is_due(step)
            self._step, stop = step, self.cycle.stop_signal()
        if is_due or (stop and self._has_unsaved_work):
            self._save(read_position(), is_accumulating)
        if stop:
            self.cycle.stop(stop)

    def finish(self, read_position: Any, *, is_accumulating: bool) -> None:
        """Saves the last step, so that the same command finds nothing left to do."""
        savers = contents.savers_of(self._trainer)
        is_wanted = self._options.every or any(s.save_top_k or s.save_last for s in savers)
        if self.files.have_changed or (is_wanted and self._has_unsaved_work):
            self._save(read_position(), is_accumulating, is_hidden=True)
        self.cycle.wait()
        self._trainer.strategy.barrier()  # Rank 0 gives the files their names.

    def _save(self, at: dict[str, Any], is_accumulating: bool, *, is_hidden: bool = False) -> None:
        files = self.files
        trainer, module = self._trainer, self._trainer.lightning_module
        epochs_done = at["loop"]["epoch_progress"]["current"]["completed"]
        with internals.as_in_epoch(trainer, epochs_done - (not at["mid_epoch"])):
            files.save_unasked(is_hidden=is_hidden)
            state = contents.gather(trainer, self.directory, files.dumped, files.take())
        state["lightning"]["loops"]["fit_loop"] = at["loop"]
        # A manual loop may accumulate at any time.
        is_pending = is_accumulating or not module.automatic_optimization
        gradients = position.gradients_of(module) if is_pending else {}
        state |= {"gradients": gradients} if gradients else {}
        state["position"] = at | {"gradients": list(gradients)}
        savers = {s.state_key: internals.saver_state(s) for s in contents.savers_of(trainer)}
        paths = contents.with_placeholder(
            {"names": files.steps, "links": files.links, "savers": savers}, self.directory
        )
        state["run"] = self.record | paths
        state["run"]["has_stopped"] = position.has_stopped_early(trainer)
        state["run"]["has_ended"] = resume_plan.has_ended(trainer, epochs_done, trainer.global_step)
        state["run"]["validation_keys"] = sorted(self.validation_keys)
        step, (validated, scores) = trainer.global_step, self._validation
        metrics = self._training_metrics() | (scores if validated == step else {})
        seconds, files.host_seconds, files.dumped = files.host_seconds, 0.0, None
        pin_and_save(self.cycle, self._pinned(), step, state, numbers_in(metrics), seconds)
        self._has_unsaved_work = False

    def _pinned(self) -> set[int]:
        return {*self.files.steps.values(), *self.record["earlier_steps"]}

    def _followed_parts(self) -> dict[str, Any]:
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        return contents.live_parts(self._trainer) | {"schedule": schedulers, "rng": mp.RNG()}

    def _batches_left(self) -> int | None:
        batches = self._trainer.num_training_batches
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        return int(batches - done) if math.isfinite(batches) else None

    def _training_metrics(self) -> dict[str, Any]:
        metrics = self._trainer.callback_metrics
        return {name: metrics[name] for name in metrics if name not in self.validation_keys}
