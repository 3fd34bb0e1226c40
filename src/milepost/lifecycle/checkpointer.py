"""The way in for one's own training loop, and the thinnest: it only says where a step ends."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast, get_args

from milepost.checkpoint import (
    Checkpoint,
    CheckpointMetrics,
    DirectoryView,
    Every,
    Keep,
    Outcome,
    Overlap,
    StateIndex,
)
from milepost.data import workers
from milepost.errors import require, require_choice, require_count
from milepost.experiment.options import Logging
from milepost.lifecycle.life_cycle import LifeCycle, State, is_clean_exit, numbers_in
from milepost.lifecycle.own_loop import OwnLoop
from milepost.lifecycle.writer_registry import take_over_from_idle
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.runtime.allowances import Allowances
from milepost.runtime.check_orders import stand_in_for
from milepost.runtime.signals import is_interactive
from milepost.storage import Place
from milepost.tensors.optimizers import parameters_of

logger = Logger(__name__)

Metrics = Mapping[str, Any]


class Checkpointer:
    """Saves a training's state in the background, and resumes it.

    A *state* is a dict of all that changes during training, such as a model and its optimizer. Use
    the Checkpointer in a `with` block, whose end waits for the last save and raises its error.

    With `every`, call `maybe_save` after each step. SIGTERM, SIGINT, SIGHUP and SIGUSR1 then make
    the next such call save, run any handler that the script has, and raise `Interrupted`. A loop
    that ends well has its last step saved.

    Args:
        directory: A path or a URL. Only one process writes there at a time.
        every: When `maybe_save` saves.
        keep: Which checkpoints stay.
        listeners: Objects with any of `begin`, `before_save`, `after_save` and `end`.
        background: If False, `save` itself does the writing.
        overlap: What is copied during the next forward and backward pass: `"optimizer"` for the
            optimizers' state, or `"all"` for the parameters too, if only optimizers write them.
            `"auto"` is `"optimizer"` for state on a CUDA GPU, and `"none"` elsewhere.
        label: The name under which `metrics` are exported.
        collective: Whether all ranks of `torch.distributed` take part, and make the same calls.
        memory: The most host memory for a save, in bytes. What doesn't fit holds the loop longer.
        mirror: A second place, to which checkpoints are copied and from which they are resumed.
        take_over: Whether to close an idle writer of this process that has the directory.
        in_order: If False, a step below the directory's newest may be saved. A resume would pass
            it over, so that is for a folder such as one of exported weights.
        log: How often `maybe_save` logs the metrics that it is given, and to which trackers.
        stall_timeout: Ends the process once no step has ended for this many seconds.
        allow_change: What may differ from the run that is resumed, and then applies:
            `"optimizer"`, `"schedule"`, `"data"`, `"code"`, `"threads"`, or the name of a part.
        exact: If False, a resume that can't be exact is accepted.

    Raises:
        LockedError: Another writer has the directory.
        SaveError: The directory can't be written.
    """

    def __init__(
        self,
        directory: Place,
        *,
        every: Every | None = None,
        keep: Keep = Keep(),  # noqa: B008
        listeners: Iterable[object] = (),
        background: bool = True,
        overlap: Overlap = "none",
        label: str = "checkpoint",
        collective: bool = True,
        memory: int | None = None,
        mirror: Place | None = None,
        take_over: bool = False,
        in_order: bool = True,
        log: Logging = Logging(),  # noqa: B008
        stall_timeout: float | None = None,
        allow_change: Iterable[str] = (),
        exact: bool = True,
    ) -> None:
        allowances = Allowances.of(allow_change, exact)
        require(
            every or not stall_timeout, "stall_timeout needs every, and maybe_save in each step."
        )
        if stand_in := stand_in_for(directory):
            directory, mirror, log = stand_in, None, replace(log, to=())
        run = RunDirectory(directory, is_plain=True)
        cycle = LifeCycle(run, "Checkpointer", stall_timeout)
        if take_over:
            take_over_from_idle(run.train)
        cycle.open(
            self,
            every=every,
            log=log,
            allowances=allowances,
            keep=keep,
            listeners=listeners,
            background=background,
            overlap=overlap,
            label=label,
            collective=collective,
            memory=memory,
            mirror=mirror,
            in_order=in_order,
        )
        self._cycle, self._writer = cycle, cycle.writer
        self._exactness, self._own_loop = cycle.exactness, OwnLoop(cycle.exactness)
        cycle.resources.callback(self._own_loop.close)
        self._last_call: tuple[int, State, Metrics | None, int] | None = None
        """The last step that ended, with its state and metrics, and the optimizers' steps then."""
        self._every, self._log_every = every, log.every_steps
        self._is_entered = self._is_watched = self._has_adopted = self._has_log = False
        self._state: State = {}
        """The latest that was given to `resume` or `maybe_save`."""
        self._is_due = False
        """Whether the step that ended last is yet to be saved, by the schedule or a signal."""
        self._last_names: set[str] = set()
        """Those of the metrics in the last call to `maybe_save`."""
        self._last_row: tuple[int, object] = (-1, ())
        """The step and the numbers that were logged last, since a loop may `save` a step twice."""
        if every:  # A signal to the whole job would otherwise kill them before the step has ended.
            cycle.resources.callback(workers.is_in_a_job.set, workers.is_in_a_job.get())
            workers.is_in_a_job.set(True)

    @property
    def directory(self) -> Path | str:
        """The directory's path, or its URL."""
        return self._writer.directory

    @property
    def resumed(self) -> Checkpoint | None:
        """The checkpoint that `resume` restored, or None."""
        return self._writer.resumed

    @property
    def last_step(self) -> int | None:
        """The step last saved or resumed. None once that is retired, or a failure is raised."""
        return self._writer.last_step

    @property
    def metrics(self) -> CheckpointMetrics:
        """How long the saves and restores have taken, and how large the checkpoints were."""
        return self._writer.metrics

    def resume(
        self, state: State | Callable[[Checkpoint], State], *, step: int | None = None
    ) -> int:
        """Restores the newest intact checkpoint in place.

        Args:
            state: The state, or a function that builds it for a checkpoint, if its form depends
                on that.
            step: Goes back to this step's checkpoint, and sets the later ones aside.

        Returns:
            The checkpoint's step, or 0 if there is none.

        Raises:
            MismatchError: The checkpoint doesn't fit the state, which is left unchanged.
            DamagedError: The directory has had checkpoints, and none of them is intact.
        """
        cycle, own_loop = self._cycle, self._own_loop
        with cycle.registration, cycle.stopwatch.doing("starting"):
            self._has_adopted, self._last_call = False, None  # It may be another state.
            if callable(state) and not hasattr(state, "state_dict"):
                resumed = cycle.resume(lambda found: self._to_restore(found, state(found)), step)
            else:
                given = cast(State, state)
                own_loop.begin_resume(given)
                self._follow(given)
                resumed = cycle.resume(lambda found: own_loop.state_to_restore(found, given), step)
                if self._every and self.resumed is None:
                    cycle.plan_rehearsal(given)
            if checkpoint := self.resumed:
                cycle.ranks.together(lambda: self._exactness.finish_resume(checkpoint))
            own_loop.finish_resume(checkpoint)
            self._exactness.begin_steps(checkpoint)
            cycle.continue_from(resumed, is_fresh=self.resumed is None)
        self._has_log, self._last_row, self._is_due = True, (-1, ()), False
        self._watch()
        cycle.begin_step()
        return resumed

    def maybe_save(
        self, step: int, state: State, metrics: Metrics | None = None
    ) -> Future[Checkpoint] | None:
        """Ends a step: logs its metrics now and then, and saves if `is_due`.

        The metrics are logged at the interval of `log`, at a save, and whenever they have a name
        that the last call's didn't. The arguments, the errors and any result are those of `save`.
        """
        self._follow(state)
        given = metrics if metrics is not None and isinstance(metrics, Mapping) else {}
        names, self._last_names = self._last_names, set(given)
        before = self._cycle.attempt.step
        is_due = self.is_due(step)
        if self._last_call and self._last_call[0] == step:
            self._last_call = int(step), state, metrics, self._last_call[3]
        if is_due:
            return self.save(step, state, metrics)
        has_passed_multiple = int(step) // self._log_every != before // self._log_every
        if given and (has_passed_multiple or not self._last_names <= names):
            self._log(int(step), given)
        return None

    def is_due(self, step: int) -> bool:
        """Ends a step, and says whether to save it. Ask after each step.

        A save is due when `every` says so, when the last one was dropped, and after a stop signal.
        That is decided once for each step, so a loop that accumulates gradients may ask again in
        the middle of the next one.
        """
        cycle = self._cycle
        with cycle.registration:
            require(
                self._every,
                "maybe_save needs an interval: Checkpointer(…, every=Every(steps=500)).",
            )
            require_count("step", step, least=0)
            number = int(step)
            if cycle.attempt.first_step is None:
                cycle.continue_from(self._start_of_log(number))
                cycle.attempt.first_step = cycle.attempt.step = max(0, number - 1)
            if number != cycle.attempt.step and not cycle.is_closed:
                self._own_loop.end_step(number)
                cycle.end_step(number)
                self._last_call = number, self._state, None, self._exactness.optimizer_steps
                cycle.rehearse(self._state)
                if not cycle.is_listening and self._watch():
                    cycle.listen()
                cycle.begin_step()
                self._is_due = bool(cycle.stop_signal()) | cycle.schedule.is_due(step)
            elif not (cycle.attempt.steps_taken or _has_gradients(self._state)):
                return cycle.schedule.is_due(step)  # The loop saves its first weights.
            return self._is_due

    def save(self, step: int, state: State, metrics: Metrics | None = None) -> Future[Checkpoint]:
        """Copies the state, once the previous save is over, and writes it in the background.

        Args:
            step: The number of steps done. Saving the newest step again replaces its checkpoint.
            state: What to save.
            metrics: Numbers by name, which are logged and become the checkpoint's scores.

        Returns:
            A future that gives the checkpoint once it is durable.

        Raises:
            SaveError: The previous save has failed.
            UsageError: The state can't be stored, or the directory has a later step.
            Interrupted: A stop signal has come. This save is durable by then.
        """
        cycle = self._cycle
        with cycle.registration:
            require_count("step", step, least=0)
            number = int(step)
            if not cycle.is_closed:
                if isinstance(metrics, Mapping):
                    self._log(number, metrics)
                if number > cycle.attempt.step:
                    self._own_loop.end_step(number)
                    cycle.end_step(number, is_next=False)
            future = self._save(step, state, metrics)
            self._is_due = False
            is_stoppable = cycle.is_listening or self._exactness.probe
            if is_stoppable and (stop_signal := cycle.stop_signal()):
                cycle.stop(stop_signal, lambda: self._save(step, state, metrics))
            return future

    def warm(self, state: State) -> None:
        """Prepares the buffer for this state in the background, so that its first save is fast."""
        with self._cycle.registration:
            self._own_loop.follow(state)
            self._cycle.warm(state)

    def needs_retake(self) -> bool:
        """Whether the last save was dropped, since the state changed under its overlapped copy.

        That is so until the next save. `is_due` asks this by itself. All ranks must ask together.
        """
        return self._writer.needs_retake()

    def finish_copy(self) -> None:
        """Waits for an overlapped copy. The optimizers' steps call this by themselves."""
        self._writer.finish_copy()

    def wait(self, *, retake: Callable[[], object] | None = None) -> None:
        """Returns once the last save is durable.

        Args:
            retake: What to call to save again, if the last save was dropped.

        Raises:
            SaveError: The last save has failed.
        """
        self._cycle.wait(retake)

    def pin(self, step: int | Iterable[int] | None) -> None:
        """Keeps this step, or these, whatever `keep` says, in place of any pinned before."""
        self._cycle.registration.require_not_taken()
        self._writer.pin(step)

    def retire(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Deletes these checkpoints now. A reader that holds one can still finish with it."""
        self._cycle.registration.require_not_taken()
        self._writer.retire(checkpoints)

    def close(self, *, outcome: Outcome = "finished") -> None:
        """Waits for the last save, and for the mirror to have it. Then frees the directory.

        Args:
            outcome: Followers end after `"finished"`. After `"stopped"` or `"failed"`, or once a
                signal has stopped the loop, they wait for the next writer.

        Raises:
            SaveError: The last save has failed.
        """
        require_choice("outcome", outcome, get_args(Outcome))
        if outcome == "finished" and not self._cycle.is_closed:
            self.__enter__().__exit__(None, None, None)
        self._cycle.close(outcome)

    def __enter__(self) -> Self:
        self._cycle.__enter__()
        self._is_entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None or is_clean_exit(error):
                self._save_the_end()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._state, self._last_call = {}, None
            self._cycle.__exit__(kind, error, traceback)

    def _follow(self, state: State) -> None:
        if not self._has_adopted:
            self._own_loop.follow(state)
            self._cycle.adopt(state)
            self._has_adopted = True
        self._cycle.schedule.follow(state)
        self._state = state

    def _to_restore(self, checkpoint: Checkpoint, state: State) -> State:
        self._own_loop.begin_resume(state)
        self._state = state
        return self._own_loop.state_to_restore(checkpoint, state)

    def _save(self, step: int, state: State, metrics: Metrics | None) -> Future[Checkpoint]:
        with self._cycle.saving():
            whole = state if self._cycle.is_closed else self._own_loop.state_to_save(state)
        return self._cycle.save(step, whole, metrics)

    def _save_the_end(self) -> None:
        """Saves the last step of a loop that has ended well, unless the state has moved on."""
        (call, self._last_call), cycle = (self._last_call, None), self._cycle
        if not call or cycle.is_closed or cycle.has_stopped:
            return
        step, state, metrics, optimizer_steps = call
        if not state or step < cycle.attempt.step:
            return
        if step != self.last_step and optimizer_steps != self._exactness.optimizer_steps:
            logger.notice(
                "The optimizer has stepped since the last call to maybe_save, so the end of this "
                "loop isn't saved. Call maybe_save before you leave the loop."
            )
            return
        if step != self.last_step:
            self.save(step, state, metrics)
        if optimizer_steps == self._exactness.optimizer_steps:
            self.wait(retake=lambda: self.save(step, state, metrics))

    def _watch(self) -> bool:
        """Returns whether steps are watched. At a prompt, a loop may have ended long ago."""
        if not self._is_watched and self._every and (self._is_entered or not is_interactive()):
            self._is_watched = True
            self._cycle.watch_for_stalls()
            if self._cycle.ranks.size > 1:
                self._cycle.watch.meet_ranks()
        return self._is_watched

    def _start_of_log(self, step: int) -> int:
        """For a loop that hasn't resumed. Rows that a checkpoint stands behind are never cut."""
        self._has_log = True
        return max(step - 1, DirectoryView(self._cycle.run.train).newest_step() or -1)

    def _log(self, step: int, metrics: Metrics) -> None:
        if not self._has_log and metrics and self._cycle.ranks.is_rank_zero:
            self._cycle.log.open(self._start_of_log(step))
        if (row := (step, numbers_in(metrics))) != self._last_row:
            self._last_row = row
            self._cycle.log_metrics(*row)


def _has_gradients(state: State) -> bool:
    optimizers = StateIndex(state, with_tensors=False).optimizers
    return any(p.grad is not None for optimizer in optimizers for p in parameters_of(optimizer))
