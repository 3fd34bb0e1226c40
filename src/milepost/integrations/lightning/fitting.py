"""Follows one `fit` through Lightning's loops: it resumes, and finds the points at which to save.

Each public method stands in for one of a loop's, which it gets as `stock`.
"""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import milepost as mp
from milepost.data.workers import shield_workers
from milepost.integrations.lightning import host_files, internals, resume_plan
from milepost.integrations.lightning.fit_saving import FitSaving
from milepost.integrations.lightning.state import contents, position
from milepost.integrations.lightning.state.loaders import Unopened
from milepost.log import Logger
from milepost.runtime.allowances import refuse_inexact

if TYPE_CHECKING:
    import lightning.pytorch as pl

logger = Logger(__name__)

SEAMS = (
    *("train", "make_loaders", "before_first_opening", "make_validation_loaders", "start_training"),
    *("start_epoch", "open_epoch", "end_batch", "end_epoch", "end_training"),
)


class Fitting:
    """Wraps the methods of Lightning's loops that `SEAMS` names, for one call of `fit`.

    `restoration` is None for a new run, and `saving` is None if the fit saves nothing.
    """

    def __init__(
        self,
        trainer: pl.Trainer,
        plan: resume_plan.ResumePlan,
        restoration: contents.Restoration | None,
        saving: FitSaving | None,
    ) -> None:
        self._trainer, self._plan, self._restoration = trainer, plan, restoration
        self._saving = saving
        self._position = position.Position(trainer)
        self._stack = ExitStack()
        self._saved: dict[str, Any] = {}
        """The position to resume from, until the loop is there."""
        self._record: dict[str, Any] = {}
        self._cut_short_at: dict[str, Any] = {}
        """The position at which a limit has ended this epoch early. A longer run resumes there."""
        self._is_accumulating = self._has_started = False
        if restoration and contents.is_ours(restoration.checkpoint):
            self._saved = restoration.checkpoint.load("position")["position"]
            self._record = host_files.record_of(restoration.checkpoint)

    def train(self, stock: Any) -> None:
        trainer = self._trainer
        if self._plan.is_already_done:
            return
        if self._saved:
            internals.clear_restart_flags(trainer)
            trainer.should_stop |= self._plan.is_newest and self._record["has_stopped"]
        elif trainer.ckpt_path and internals.is_in_an_epochs_last_hook(trainer):
            # Under max_steps, Lightning would add one more batch to that epoch.
            trainer.fit_loop.epoch_progress.increment_completed()
            internals.clear_restart_flags(trainer)
        with self._stack:
            self._stack.callback(self._position.loaders.close)
            stock()
            has_data = trainer.train_dataloader is not None and trainer.num_training_batches
            if self._saved and has_data and not self._has_started:
                # Lightning skips a run that is over, but its last hooks may still have work to do.
                internals.end_stochastic_averaging(trainer)
                trainer.fit_loop.on_run_start()
                trainer.fit_loop.on_run_end()

    def make_loaders(self, stock: Any) -> None:
        trainer, before = self._trainer, internals.loaders_epochs(self._trainer)[0]
        is_first = internals.training_loaders(trainer) is None
        generators = mp.RNG().state_dict() if position.reloads(trainer) else None
        try:
            stock()
        finally:
            if (combined := internals.training_loaders(trainer)) is not None:
                combined.flattened[:] = [
                    each.loader if isinstance(each, Unopened) else each
                    for each in combined.flattened
                ]
        if generators and (is_first or before != internals.loaders_epochs(trainer)[0]):
            self._position.generators["loaders"] = generators

    def before_first_opening(self, stock: Any) -> None:
        """Lightning would draw the first epoch's order now, before any position is restored."""
        stock()
        loaders = internals.training_loaders(self._trainer).flattened
        loaders[:] = map(Unopened, loaders)

    def make_validation_loaders(self, stock: Any) -> None:
        stock()
        for loader in internals.validation_loaders(self._trainer):
            shield_workers(loader)

    def start_training(self, stock: Any) -> None:
        trainer, saved, self._has_started = self._trainer, self._saved, True
        if saved:
            self._position.remake_loaders(saved)
            for saver in contents.savers_of(trainer):
                if state := self._record["savers"].get(saver.state_key):
                    internals.restore_saver_state(saver, state)
        if self._saving:
            self._saving.record |= self._check_setup(self._saving)
            self._saving.validation_keys.update(self._record.get("validation_keys", ()))
            if self._plan.set_aside_after is not None:  # Only now is ckpt_path known to fit.
                host_files.go_back(self._saving.cycle, self._plan.set_aside_after)
                self._saving.files.has_gone_back = True
            self._saving.start(self._stack)
        self._position.note_start()
        stock()
        if self._saving:  # What the hooks have just set up belongs to this process.
            self._saving.follow()
            self._saving.cycle.exactness.begin_steps(None)
        if saved:
            # The rates are read after this hook, since scripts set a new one in it.
            has_checked = trainer.num_sanity_val_steps and not saved["mid_epoch"]
            sanity = ("on_validation_start", "on_validation_end") if has_checked else ()
            self._revert_hooks(self._rates(), "on_train_start", *sanity)
        if saved and not saved["mid_epoch"]:
            self._restore_position()

    def start_epoch(self, stock: Any) -> None:
        self._cut_short_at = {}
        if not self._saved:
            self._position.generators["epoch"] = mp.RNG().state_dict()
            stock()
            return
        rates = self._rates()
        mp.RNG().load_state_dict(self._saved["generators"]["epoch"])
        stock()
        self._revert_hooks(rates, "on_train_epoch_start")

    def open_epoch(self, stock: Any, fetcher: Any) -> None:
        trainer, tracked = self._trainer, self._position.loaders
        combined = internals.training_loaders(trainer)
        progress = trainer.fit_loop.epoch_loop.batch_progress
        fetcher.setup(internals.host(trainer, "utilities").CombinedLoader(range(0)))
        stock(fetcher)
        if self._saving and position.reloads(trainer):
            self._saving.follow()
        if self._saved:
            self._restore_position()
        elif not internals.has_used_all_batches(trainer):
            for loader in tracked.of(combined):
                loader.skip(progress.current.ready)
        tracked.open(combined, fetcher, progress.current.ready)

    def end_batch(self, stock: Any, fetcher: Any) -> None:
        trainer = self._trainer
        stock(fetcher)
        if not self._saving:
            return
        self._saving.note_batch()
        self._is_accumulating = internals.is_accumulating(trainer)
        internals.end_iteration(trainer.fit_loop.epoch_loop)
        if not trainer.fit_loop.epoch_loop.done:
            self._saving.save_if_due(
                lambda: self._position.read(mid_epoch=True), is_accumulating=self._is_accumulating
            )
        elif not internals.has_used_all_batches(trainer):
            self._cut_short_at = self._position.read(mid_epoch=True)

    def end_epoch(self, stock: Any) -> None:
        stock()
        self._is_accumulating &= bool(self._cut_short_at)
        if self._saving:
            self._saving.save_if_due(self._between_epochs, is_accumulating=self._is_accumulating)
            try:
                self._saving.check_metrics()
            except mp.UsageError:  # The corrected script resumes from here.
                self._saving.finish(self._between_epochs, is_accumulating=self._is_accumulating)
                raise

    def end_training(self, stock: Any) -> None:
        if self._saved:  # The limit that cut this epoch short still holds.
            self._cut_short_at, self._saved = self._saved, self._saved | {"logged": {}}
            self._restore_position()
            self._trainer.fit_loop.epoch_progress.increment_processed()
            self._trainer.fit_loop.epoch_progress.increment_completed()
        if self._saving:
            self._saving.finish(self._between_epochs, is_accumulating=self._is_accumulating)
            self._saving.cycle.end_steps()
        if self._restoration and self._trainer.global_step == self._restoration.checkpoint.step:
            logger.notice(
                "The run in %s has already ended, at step %d, so nothing was trained.",
                *(contents.directory_of(self._restoration.checkpoint), self._trainer.global_step),
            )
        stock()
        if self._saving:  # ModelCheckpoint may name a last step only now.
            self._saving.finish(self._between_epochs, is_accumulating=self._is_accumulating)

    def _rates(self) -> tuple[list[Any], list[Any]]:
        trainer = self._trainer
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        schedules = [(each, copy.deepcopy(each.state_dict())) for each in schedulers]
        return [copy.copy(group.get("lr")) for group in groups], schedules

    def _revert_hooks(self, rates: tuple[list[Any], list[Any]], *hooks: str) -> None:
        """A resume runs hooks again, for what they set up that no checkpoint holds.

        Whatever they do to the state that it does hold, they had done before the save.
        """
        trainer = self._trainer
        if not (self._restoration and any(contents.has_hook(trainer, hook) for hook in hooks)):
            return
        self._restoration.repeat()
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        for group, rate in zip(groups, rates[0], strict=False):
            group.update({} if rate is None else {"lr": rate})
        for scheduler, schedule in rates[1]:
            scheduler.load_state_dict(schedule)
        internals.clear_restart_flags(trainer)

    def _between_epochs(self) -> dict[str, Any]:
        if self._cut_short_at:
            return self._cut_short_at | self._position.latest_metrics()
        return self._position.read(mid_epoch=False)

    def _restore_position(self) -> None:
        saved, self._saved = self._saved, {}
        if self._saving:
            self._restore_hidden_parts(self._saving)
        if saved["gradients"] and self._restoration:
            module, checkpoint = self._trainer.lightning_module, self._restoration.checkpoint
            position.restore_gradients(module, checkpoint, saved["gradients"])
        self._position.restore(saved)

    def _check_setup(self, saving: FitSaving) -> dict[str, Any]:
        """Refuses to take another run for this one, by what is known only once all is set up."""
        trainer, cycle, plan = self._trainer, saving.cycle, self._plan
        has_state = internals.host(trainer, "utilities.model_helpers").is_overridden(
            "load_state_dict", trainer.datamodule
        )
        may_change = position.reloads(trainer) or has_state or resume_plan.has_finder(trainer)
        cycle.exactness.note_data({} if may_change else saving.loaders())
        if self._saved:
            cycle.ranks.together(lambda: self._hidden_parts(saving))
            if any(internals.is_a(one, "ModelPruning") for one in internals.callbacks_of(trainer)):
                refuse_inexact("ModelPruning leaves its masks out of a checkpoint.")
        # Batches of another size would make the saved position another place in the data.
        batches = None if may_change else trainer.num_training_batches
        if self._saved and self._saved["size"][0] == trainer.world_size:
            then, now = trainer.strategy.broadcast((self._record["batches"], batches))
            if then and now and then != now:
                change = {"an epoch's batches": f"an epoch had {then} batches and has {now}"}
                allowances = plan.allowances or cycle.exactness.allowances
                plan.allowances = resume_plan.refuse_unallowed(
                    trainer.ckpt_path, change, allowances
                )
        if plan.allowances:
            cycle.resources.enter_context(plan.allowances.in_force())
        return {"batches": batches}

    def _hidden_parts(self, saving: FitSaving) -> dict[str, Any]:
        """Raises MismatchError if the optimizers, the schedules or the data have been edited."""
        assert self._restoration
        checkpoint, exactness = self._restoration.checkpoint, saving.cycle.exactness
        return exactness.state_to_restore(checkpoint, {}, self._plan.allowances)

    def _restore_hidden_parts(self, saving: FitSaving) -> None:
        assert self._restoration
        checkpoint, exactness = self._restoration.checkpoint, saving.cycle.exactness
        if hidden := self._hidden_parts(saving):
            checkpoint.restore(hidden)
        has_changes = bool(self._plan.allowances)
        exactness.finish_resume(checkpoint, rebuilds=bool(self._plan.changes))
        exactness.begin_steps(checkpoint, has_changes=has_changes)
