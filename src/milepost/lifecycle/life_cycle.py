"""Takes a training process from its start to its end, whichever way in its loop has come by.

A way in makes these calls, in this order:

1. `open`, which takes the directory, and `watch_for_stalls`.
2. `resume`, and then `continue_from` once the whole state is in place. A new run also calls
   `plan_rehearsal` now, and `rehearse` after its first step. Its `exactness` takes part in both.
3. `listen`, after which a stop signal waits for a step to end.
4. Around each step: `begin_step` and `end_step`, and then `log_metrics` and `save` as they are due.
   If `stop_signal` gives one, it saves and calls `stop`, which raises.
5. `close`, which leaving the `with` block calls too.
"""

from __future__ import annotations

import os
import signal
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from typing import Any, NoReturn, Self

from milepost.checkpoint import (
    Checkpoint,
    CheckpointWriter,
    DirectoryView,
    Every,
    Outcome,
    StateIndex,
    directory_of,
)
from milepost.device import cuda
from milepost.errors import Interrupted, require, require_positive
from milepost.experiment.options import Logging
from milepost.lifecycle.attempt import Attempt
from milepost.lifecycle.exactness import Exactness
from milepost.lifecycle.probe import WayIn
from milepost.lifecycle.rehearsal import Rehearsal
from milepost.lifecycle.save_schedule import SaveSchedule
from milepost.lifecycle.stopwatch import Stopwatch
from milepost.lifecycle.watchdog.watch import StallWatch
from milepost.lifecycle.writer_registry import Registration
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.run.job_status import ending
from milepost.run.mirrored_run import mirror_target
from milepost.run.training_log import TrainingLog
from milepost.run.withdrawing import withdraw_after
from milepost.runtime.allowances import Allowances
from milepost.runtime.distributed import Ranks
from milepost.runtime.signals import KeyboardInterrupted, Signals, is_main_thread
from milepost.storage import Place
from milepost.tensors import buffers
from milepost.trackers import supervisor

logger = Logger(__name__)

State = Mapping[str, Any]


class LifeCycle:
    """Resumes, saves, logs and stops one training, and keeps its status and its watchdog.

    All ranks make the same calls. The arguments are described at `milepost.Checkpointer`.
    """

    def __init__(self, run: RunDirectory, way_in: WayIn, stall_timeout: float | None) -> None:
        require_positive("stall_timeout", stall_timeout, optional=True)
        self.run, self._way_in, self._pid = run, way_in, os.getpid()
        self.stopwatch = Stopwatch()
        self.log = TrainingLog(run, is_hosted=way_in == "plug-in")
        self.watch = StallWatch(run, stall_timeout, is_own_loop=way_in == "Checkpointer")
        self.ctrl_c: type[Interrupted] = KeyboardInterrupted
        """What `stop` raises for Ctrl-C."""
        self.resources = ExitStack()
        """Whatever is entered here is closed after the writer."""
        self.is_closed = self.is_listening = False
        self._has_listened = self.has_stopped = self._has_gone_back = False
        self._listening = ExitStack()
        self._trackers = supervisor.Trackers()
        self._rehearsal: Rehearsal | None = None
        self._booked_seconds = 0.0
        """How much of the writer's blocked time the stopwatch already has under "saving"."""

    # Starting

    def open(
        self,
        owner: object,
        *,
        every: Every | None,
        log: Logging,
        allowances: Allowances,
        listeners: Iterable[object] = (),
        leave: Callable[[], None] | None = None,
        mirror: Place | None = None,
        look_back: int = 0,
        **options: Any,
    ) -> None:
        """Takes the directory, with a CheckpointWriter that gets `listeners` and the `options`.

        The directory is freed if `owner`, the way in, is dropped unclosed. `leave` is its method
        that a newer writer calls to take over, which by default closes this life cycle. A new
        machine fetches the last `look_back` steps from the `mirror`, and not only the newest.
        """
        require(every is None or isinstance(every, Every), "every must be like Every(steps=500).")
        require(isinstance(log, Logging), 'log must be like Logging(to=("wandb",)).')
        self._tracker_names, self._has_mirror = log.to, mirror is not None
        if log.to:
            with closing(Ranks(alone=not options.get("collective", True))) as ranks:
                ranks.on_rank_zero(lambda: supervisor.check_setup(log.to))
        target = mirror_target(
            self.run,
            mirror,
            is_hosted=self._way_in == "plug-in",
            fetches_trackers=not supervisor.is_managed(),  # A manager has fetched them already.
            look_back=look_back,
        )
        with self._waiting_for_mirror():
            writer = CheckpointWriter(
                self.run.train, listeners=[*listeners, self.log], mirror=target, **options
            )
        self.writer, self.ranks, self.schedule = writer, writer.ranks, SaveSchedule(every, writer)
        self.attempt = Attempt(self.run, self.stopwatch, self.watch, writer.metrics)
        self.exactness = Exactness(self.run, self.ranks, allowances, self._way_in)
        self.resources.callback(self.exactness.close)
        self.resources.enter_context(allowances.in_force())
        self.registration = Registration(
            self.run.train, self._way_in, leave or self._leave, self.ranks.size
        )
        self._finalizer = weakref.finalize(owner, self._abandon)

    def watch_for_stalls(self, *, at_once: bool = False) -> None:
        """Starts the watchdog: `at_once`, or else only if the training lasts."""
        self.watch.start(at_once=at_once)
        self.stopwatch.show_on(self.watch.board)

    def adopt(self, state: State) -> None:
        """Notes how the state's modules were built, and hooks what an exact resume needs hooked."""
        self.writer.watch_optimizers(state)
        for module in StateIndex(state, with_tensors=False).modules.values():
            buffers.note_as_built(module)
            self.resources.enter_context(cuda.resumable_rnn_dropout(module))

    def resume(self, state_for: Callable[[Checkpoint], State], step: int | None = None) -> int:
        """Restores the newest intact checkpoint, or that of `step`, and returns its step or 0."""

        def followed(checkpoint: Checkpoint) -> State:
            self.schedule.follow(state := state_for(checkpoint))
            return state

        newest = None if step is None else DirectoryView(self.run.train).newest_step()
        with self._waiting_for_mirror() if self.run.is_plain else nullcontext():
            resumed = self.writer.resume(followed, step=step)
        self._has_gone_back |= (newest or 0) > resumed
        self.schedule.note_saved(resumed)
        return resumed

    def go_back(self, step: int) -> None:
        """Sets the checkpoints after `step` aside, in the mirror too. Resume at `step` next."""
        with self.stopwatch.unwatched():
            self.ranks.together(lambda: self.writer.set_aside_after(step))
        self._has_gone_back = True

    def continue_from(self, step: int, *, is_fresh: bool = False) -> None:
        """Continues the log and the status from this step, whose state is now in place.

        With `is_fresh` nothing was restored, so even the rows of this step will be logged again.
        """
        attempt, is_first_call = self.attempt, self.attempt.first_step is None
        attempt.step = step
        attempt.first_step = step if is_first_call else attempt.first_step
        if self.ranks.is_rank_zero:
            attempt.metrics = self.log.open(step - is_fresh)
        if self.run.is_plain and self.ranks.is_rank_zero:  # A Trainer does these in its own order.
            if self._has_gone_back:
                withdraw_after(self.run, step)
                supervisor.note_start_over(self.run)  # A tracker can't take a step back.
                shelf = directory_of(self.run.root)
                logger.notice("Any later checkpoints in %s are set aside, as abandoned-*.", shelf)
            if is_first_call:
                attempt.begin()
                self.start_trackers()
        self._has_gone_back = False

    def plan_rehearsal(self, state: State) -> None:
        """Takes a new run's state as it was built, which is what a resume would restore into."""
        self._rehearsal = Rehearsal(state)

    def rehearse(self, state: State) -> None:
        """Raises UsageError if the state couldn't be resumed. Only the first call does anything."""
        rehearsal, self._rehearsal = self._rehearsal, None
        if rehearsal:
            with self.stopwatch.doing("starting"):
                self.writer.finish_copy()
                self.ranks.together(lambda: rehearsal.run(state))

    def start_trackers(self) -> None:
        """Begins to send the log to the trackers that were named to `open`."""
        self._trackers.start(self.run, self._tracker_names if self.ranks.is_rank_zero else ())

    # Stepping

    def begin_step(self) -> None:
        """Notes that the next step begins now. A plug-in switches to "steps" once it has data."""
        self.stopwatch.note_step(self.attempt.step + 1)
        self.stopwatch.switch("data" if self._way_in == "plug-in" else "steps")

    def end_step(self, step: int, *, is_next: bool = True) -> None:
        """Notes that this step is over. It may have advanced by more than 1, as tokens do.

        Raises MismatchError if it is redone after a resume, and has come out otherwise. `is_next`
        is False for a loop that tells of a step only when it saves one.
        """
        attempt = self.attempt
        if step != attempt.step:
            self.exactness.end_step(step, is_next=is_next)
        attempt.step, attempt.steps_taken = step, attempt.steps_taken + max(0, step - attempt.step)
        self._book_optimizer_wait()
        self.watch.signals.reclaim_sigterm()
        if self.watch.board.held_signal and not self.signals.received:
            self.watch.forget_signals()  # It went to a handler that the script has set since.

    def log_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds a row with those of the metrics that are numbers to a plain directory's log."""
        if self.ranks.is_rank_zero and (numbers := numbers_in(metrics)):
            self.attempt.metrics = self.attempt.metrics | numbers
            self.log.write(step, 0, numbers)

    def save(
        self, step: int, state: State, metrics: Mapping[str, Any] | None = None
    ) -> Future[Checkpoint]:
        """Starts a save, as `CheckpointWriter.save` does, and begins the next interval."""
        started, before = time.monotonic(), self.writer.metrics.blocked.count
        try:
            with self.saving():
                saving = self.writer.save(step, state, metrics)
                self.exactness.note_save(saving)
                return saving
        finally:
            # A listener's error is raised only once the save has begun.
            if self.writer.metrics.blocked.count > before:
                self.schedule.note_saved(step, started)

    def wait(self, retake: Callable[[], object] | None = None) -> None:
        """Returns once the last save is durable. `retake` saves again if that one was dropped."""
        with self.saving():
            self.writer.wait(retake=retake)

    def warm(self, state: State) -> None:
        """Adopts the state, and prepares the buffer for its first save."""
        with self.saving():
            self.writer.warm(state)
            self.adopt(state)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Books the block's time to saving."""
        self._book_optimizer_wait()
        with self.stopwatch.doing("saving"):
            try:
                yield
            finally:
                self._booked_seconds = self.writer.metrics.blocked.sum

    def _book_optimizer_wait(self) -> None:
        """An optimizer's step waits for an overlapped copy by itself, which is saving too."""
        if (blocked := self.writer.metrics.blocked.sum) > self._booked_seconds:
            self.stopwatch.move(blocked - self._booked_seconds, "steps", "saving")
            self._booked_seconds = blocked

    # Signals

    @property
    def signals(self) -> Signals:
        """Where a stop signal waits. All loops on the main thread share it."""
        return self.watch.signals

    def listen(self) -> None:
        """From now on, a stop signal waits for a step to end, unless none does for too long."""
        if self.is_listening:
            return
        self.is_listening = self._has_listened = True
        self.watch.signals = _main_signals if is_main_thread() else Signals()
        self.watch.forget_signals()
        if is_main_thread():
            _listeners.append(self)
            self._listening.callback(_remove_listener, self)
        self._listening.enter_context(self.signals.caught())
        self._listening.enter_context(self.watch.hearing_signals())

    def stop_listening(self) -> None:
        """Gives the signals back to the script's handlers."""
        self.is_listening = False
        self._listening.close()
        self.watch.forget_signals()

    @property
    def own_signal(self) -> int:
        """The stop signal that this rank has had, or 0. `milepost check` asks for a save so too."""
        probe = self.exactness.probe
        return signal.SIGTERM if probe and probe.wants_save else self.watch.signals.received

    def stop_signal(self) -> int:
        """Returns the stop signal that any rank has had, or 0."""
        own = self.own_signal
        number = own if self.ranks.size == 1 else int(self.ranks.largest([own])[0])
        self.has_stopped &= bool(number)
        return number

    def stop(
        self, number: int, retake: Callable[[], object] | None = None, *, passes_on: bool = True
    ) -> None:
        """Answers a signal: waits for the last save, calls the script's handler, and raises.

        `retake` saves again if that save was dropped. A Checkpointer returns at its first call if
        another loop has yet to save for this signal, which then raises.
        """
        self.wait(retake)
        if self.exactness.probe:
            self.exactness.probe.kill()
        if self._way_in == "Checkpointer" and not self.has_stopped:
            self.has_stopped = True
            if self.ranks.largest([not all(other.has_stopped for other in _listeners)])[0]:
                return
        if self.ranks.is_rank_zero:
            logger.info("Stopped by a signal. Step %d is saved.", self.attempt.step)
        self._answer(number, passes_on=passes_on)

    def end_steps(self) -> None:
        """Notes that the last step is saved. A signal that has come since still means stop."""
        if self.is_listening and (number := self.stop_signal()):
            self.stop(number)
        self.stop_listening()
        self.stopwatch.switch("closing")

    def _answer(self, number: int, *, passes_on: bool = True) -> NoReturn:
        for cycle in {self, *_listeners}:
            cycle.has_stopped = True
            cycle.watch.forget_signals()
        self.signals.answer(number, passes_on=passes_on, ctrl_c=self.ctrl_c)

    # Ending

    def close(
        self,
        outcome: Outcome,
        reason: str = "",
        error: BaseException | None = None,
        first: Callable[[], None] | None = None,
    ) -> None:
        """Records how the training has ended, waits for its last save, and frees everything.

        `error` is what has ended it, if anything. A failure to close is then only added to that.
        `first` closes the loop's own parts.
        """
        if self.is_closed:
            return
        self.is_closed = True
        self.registration.end()
        self._finalizer.detach()
        if outcome == "finished" and self.has_stopped and self.run.is_plain:
            outcome, reason = "stopped", "by a signal"  # The script has caught `Interrupted`.
        self.stopwatch.switch("closing")
        try:
            with ExitStack() as stack:
                stack.callback(self._trackers.close, error)  # Last, so that it holds up nothing.
                stack.callback(self.watch.close)
                stack.callback(self.resources.close)
                stack.callback(self._close_writer, outcome)
                stack.callback(self.attempt.end, outcome, reason)
                if first:
                    first()
        except Exception as failure:
            if error is None:
                raise
            if failure is not error:  # What ended the loop stays the error that the caller sees.
                error.add_note(f"Closing the {self._way_in.lower()} failed too: {failure}")

    def __enter__(self) -> Self:
        self.registration.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.registration.__exit__()
        if error is None or is_clean_exit(error):
            self.close("finished")
        else:
            self.close(*ending(error), error)

    def _close_writer(self, outcome: Outcome) -> None:
        """A launcher signals the other ranks once one has ended. That mustn't cost a last save."""
        signals = self.signals
        with signals.caught(impatient=True) if self._has_listened else nullcontext():
            self.stop_listening()
            with self._waiting_for_mirror():
                self.writer.close(outcome=outcome)
            if signals.received and outcome == "finished" and not _listeners:
                self._answer(signals.received)

    def _leave(self) -> None:
        self.close("stopped", "a newer writer took over")  # So that followers wait for that one.

    def _abandon(self) -> None:
        """Frees what a way in has left open, at exit or when it is dropped."""
        if os.getpid() != self._pid:  # A forked data worker has only a copy.
            return
        pending = 0 if len(_listeners) > 1 else self.signals.received * self.is_listening
        self.stop_listening()
        self._trackers.release()
        self.watch.close()
        self.resources.close()
        self.registration.end()
        # A finalizer has no caller to raise to.
        with suppress(Exception):
            self.attempt.end("stopped", "its program never closed it")
            if self.has_stopped or self._way_in != "Checkpointer":
                self.writer.close(outcome="stopped")
        self.log.close()
        del self.writer, self.schedule  # The writer frees the directory once its save is over.
        if pending:
            signal.raise_signal(pending)

    def _waiting_for_mirror(self) -> AbstractContextManager[None]:
        """A large transfer is no stall, and each wait for a mirror has a limit of its own."""
        return self.stopwatch.unwatched() if self._has_mirror else nullcontext()


def is_clean_exit(error: BaseException) -> bool:
    """Whether the error is a call of `sys.exit` that reports success."""
    return isinstance(error, SystemExit) and not error.code


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Returns the metrics that are single numbers. Loops also log text, tables and arrays."""
    numbers = {}
    for name, value in metrics.items():
        if not isinstance(value, str):
            with suppress(TypeError, ValueError, OverflowError, RuntimeError):
                numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
    return numbers


def _remove_listener(cycle: LifeCycle) -> None:
    if cycle in _listeners:  # A forked child's list is empty.
        _listeners.remove(cycle)


def _give_up_if_overdue(number: int) -> bool:
    """Runs in the signal handler. Returns whether the signal was only a watchdog's reminder."""
    if not sum(cycle.watch.hear(number) for cycle in _listeners):
        return False
    if all(cycle.watch.is_overdue for cycle in _listeners):
        logger.failure(
            "No step has ended since %s, so this stops without a save. The same command resumes "
            "from the last checkpoint.",
            signal.Signals(number).name,
        )
        _listeners[-1]._answer(number)
    return True


_listeners: list[LifeCycle] = []
"""The life cycles on the main thread for which a signal waits, since a loop may have several."""
_main_signals = Signals()
_main_signals.intercept = _give_up_if_overdue
os.register_at_fork(after_in_child=_listeners.clear)
