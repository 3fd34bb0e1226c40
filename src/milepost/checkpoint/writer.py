"""The directory's one writer, as a training loop sees it."""

from __future__ import annotations

import errno
import operator
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, get_args

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.metrics import CheckpointMetrics
from milepost.checkpoint.mirror.locations import Places
from milepost.checkpoint.mirror.target import MirrorTarget
from milepost.checkpoint.policy import Every, Keep, Overlap
from milepost.checkpoint.save.commit import Save, explain_failure
from milepost.checkpoint.save.overlap import StepWatches
from milepost.checkpoint.save.pipeline import Pipeline, Request
from milepost.checkpoint.save.staging import Buffer
from milepost.checkpoint.save_schedule import EpochCount, Pace
from milepost.checkpoint.state.parts import StateIndex, check_state
from milepost.checkpoint.writer_registry import Tenancy, in_use, take_over_from_idle
from milepost.device import cuda
from milepost.errors import (
    MilepostError,
    OvertakenError,
    SaveError,
    require,
    require_choice,
    require_count,
)
from milepost.log import Logger
from milepost.runtime.distributed import Ranks
from milepost.runtime.launcher import end_with_launcher
from milepost.runtime.threads import WaitableThread
from milepost.storage import Place, locate
from milepost.tensors import buffers

logger = Logger(__name__)


class Listeners:
    """Calls the user's listeners. One's failure is raised later, so that it costs no checkpoint."""

    def __init__(self, listeners: Iterable[object]) -> None:
        self._listeners = list(listeners)
        self._failure: BaseException | None = None

    def notify(self, event: str, *arguments: object) -> None:
        for listener in self._listeners:
            if method := getattr(listener, event, None):
                self.guard(partial(method, *arguments))

    def guard(self, action: Callable[[], object]) -> None:
        try:
            action()
        except (Exception, SystemExit) as error:  # On the writer's thread, an exit would be lost.
            if self._failure is None:
                self._failure = error
            else:
                logger.failure("Also failed beside a save: %r", error)

    def take_failure(self) -> BaseException | None:
        """The first failure since the last call."""
        failure, self._failure = self._failure, None
        return failure


State = Mapping[str, Any]
Outcome = Literal["finished", "stopped", "failed"]


class CheckpointWriter:
    """Saves a state in the background and resumes it. Leaving its `with` waits and raises.

    A save first copies the state, and then writes the copy in the background. With `overlap`, the
    copying also runs in the background, during the next forward and backward pass: `"optimizer"`
    for the optimizers' state, and `"all"` for the parameters too, if only optimizers write them.
    `"auto"` is `"optimizer"` for state on a CUDA GPU, and `"none"` elsewhere.
    `memory` is the most host bytes that a save may hold; what doesn't fit holds the loop longer.
    `mirror` is a second place, to which checkpoints are copied and from which they are resumed.
    Under `torch.distributed` every rank makes the same calls, unless `collective` is False.
    `take_over` first closes an idle Checkpointer or Trainer of this process that has the directory.
    A save below the directory's newest step is refused, since a resume would pass it over. Where
    nobody resumes, as in a folder of exported weights, `in_order=False` allows it.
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
        mirror: Place | MirrorTarget | None = None,
        take_over: bool = False,
        in_order: bool = True,
    ) -> None:
        require(every is None or isinstance(every, Every), "every must be like Every(steps=500).")
        require(isinstance(keep, Keep), "keep must be like Keep(last=3).")
        require_choice("overlap", overlap, get_args(Overlap))
        require_count("memory", memory, optional=True)
        self.metrics = CheckpointMetrics(label)
        self.resumed: Checkpoint | None = None
        self._every = every
        self.checks_metric = True
        """Whether a `Keep.metric` that the scores refute raises. A Trainer checks it itself."""
        self._pace = Pace(every.overhead) if every and every.overhead else None
        self._epochs = EpochCount(every.epochs) if every and every.epochs else None
        self._listeners = Listeners(listeners)
        self._background = background
        self._overlap: Overlap = overlap if background else "none"
        self._worker: WaitableThread | None = None
        self._unsettled: Save | None = None
        """The save in flight, while it still relies on tensors that the next step will write."""
        self._may_need_retake = False
        self._pinned, self._ranked_metric = frozenset[int](), keep.best and keep.metric
        self._rnn_hooks = ExitStack()
        self._watches = StepWatches(self.finish_copy, only_on_gpus=overlap == "auto")
        self._has_seen_state = False
        self._failure: Exception | None = None
        self._failure_raised = False
        self._last_step: int | None = None
        self._in_order = in_order
        self._newest_step: int | None = None
        """The directory's, as every rank knows it. None where rank 0 must be asked."""
        self._previous_step: int | None = None
        """The last that was saved, resumed or found not to be due."""
        self._durable_step = 0
        self._last_saved_at = self._protected_until = time.monotonic()
        self._closed = False
        end_with_launcher()
        self._root = locate(directory)
        self._places = places = Places(self._root, mirror)
        if take_over:
            take_over_from_idle(self._root)
        # The loop and the writing thread run at the same time, so each has a channel of its own.
        with ExitStack() as stack:
            self._ranks = stack.enter_context(closing(Ranks(alone=not collective)))
            self._writing_ranks = stack.enter_context(closing(Ranks(alone=not collective)))
            stack.callback(places.abandon, "failed")
            places.open(self._writing_ranks, keep, label)
            own_root = places.nodes.writing_root
            self._pipeline = Pipeline(own_root, memory, self._ranks.rank, self._ranks.size)
            stack.pop_all()
        self._owner = places.owner
        if self._owner:
            notify = partial(self._listeners.notify, "_before_publishing")
            self._owner.before_publishing = partial(places.before_publishing, notify)
        self._finalizer = weakref.finalize(self, _release_unclosed, self._pipeline.buffer, places)
        self._tenancy = Tenancy(self._root, "Checkpointer", self._leave, self._ranks.size)
        with self._tenancy:
            self._listeners.notify("begin")

    @property
    def directory(self) -> Path | str:
        return self._root.path

    @property
    def last_step(self) -> int | None:
        """The step last saved or resumed. None once that is retired, or a failure is raised."""
        return self._last_step

    @in_use
    def resume(
        self, state: State | Callable[[Checkpoint], State], *, step: int | None = None
    ) -> int:
        """Restores the newest intact checkpoint in place, and returns its step, or 0 for none.

        Where the state's form depends on the checkpoint, pass a function that builds it from one.
        With `step` it goes back to that one, and sets the later ones aside.
        """
        self._require_open()
        require_count("step", step, least=0, optional=True)
        if not callable(state) or hasattr(state, "state_dict"):
            self._watch_optimizers(state)  # type: ignore[arg-type]
            self._following(state)  # type: ignore[arg-type]
        self._join()
        started = time.monotonic()
        if self._was_overtaken:  # The state that it would have held is given up now.
            self._overlap, self._failure, self._last_step = "none", None, None

        def restore(checkpoint: Checkpoint) -> None:
            def get_state() -> State:
                return self._following(state(checkpoint) if callable(state) else state)

            checkpoint.restore_among(self._ranks, get_state)

        self.resumed = self._places.restore(self._ranks, restore, step)
        self._pipeline.start_over(self.resumed)
        self._newest_step, self._previous_step = None, self.resumed.step if self.resumed else 0
        if self.resumed is None:
            return 0
        if self._epochs:
            self._epochs.note_saved()
        self._last_step = self._durable_step = self.resumed.step
        self._last_saved_at = self._protected_until = time.monotonic()
        self.metrics.read.observe(self._last_saved_at - started)
        return self.resumed.step

    def maybe_save(
        self, step: int, state: State, metrics: Mapping[str, Any] | None = None
    ) -> Future[Checkpoint] | None:
        """Saves where `every` says that it is time."""
        if not self._has_seen_state:
            self._watch_optimizers(state)
        self._following(state)
        return self.save(step, state, metrics) if self.is_due(step) else None

    @in_use
    def is_due(self, step: int) -> bool:
        """With `Every(overhead=…)` it also times the steps, so ask at each one."""
        every = self._every
        require(every, "maybe_save needs an interval: Checkpointer(…, every=Every(steps=500)).")
        assert every is not None
        if self.needs_retake():
            return True
        if step == self._last_step:
            return False
        if every.steps:
            return self._has_passed_multiple(step, every.steps)
        if self._epochs:
            return self._epochs.is_due()
        if self._pace:
            return self._ranks.largest([self._seconds_left(self._pace, step)])[0] <= 0
        waited = time.monotonic() - self._last_saved_at
        return self._ranks.largest([waited])[0] >= (every.seconds or 0)

    def needs_retake(self) -> bool:
        """Whether the last save was dropped, since the state changed under it. `is_due` asks this.

        That is so from when it is known until the next save. All ranks must ask together.
        """
        if not self._may_need_retake:
            return False
        is_writing = bool(self._worker and not self._worker.has_ended)
        is_writing_anywhere, was_dropped = self._ranks.largest([is_writing, self._was_overtaken])
        self._may_need_retake = bool(is_writing_anywhere or was_dropped)
        return bool(was_dropped)

    @in_use
    def save(
        self, step: int, state: State, metrics: Mapping[str, Any] | None = None
    ) -> Future[Checkpoint]:
        """Takes a snapshot, once the previous save is over. The future resolves when durable."""
        self._require_open()
        require_count("step", step, least=0)
        step, started = operator.index(step), time.monotonic()
        require(step < 1 << 63, "step must fit in 63 bits.")
        self._join()
        if self._was_overtaken:
            self._overlap, self._newest_step = "none", None
        elif self._failure and not self._failure_raised:
            self._raise_failure()
        self._require_in_order(step)
        self._listeners.notify("before_save", step)
        vouch_for = self._watches.vouch_for
        # No later step can stand in for one that is pinned, or that may be the best.
        is_ranked = isinstance(metrics, Mapping) and self._ranked_metric in metrics
        is_needed = is_ranked or step in self._pinned
        may_assume = self._overlap != "none" and not is_needed
        request = Request(
            step, time.time(), state, metrics or {}, self._overlap, vouch_for, may_assume
        )
        save = self._pipeline.begin(request, self._ranks)
        self._unsettled = save if save.snapshot.is_deferred or save.survey.is_assumed else None
        self._may_need_retake = save.may_be_overtaken or self._ranks.size == 1
        if self._pace:
            self._pace.note_save(step, started)
        if self._epochs:
            self._epochs.note_saved()
        self._failure, self._last_step = None, step
        self._newest_step = self._previous_step = step
        self._last_saved_at = taken = time.monotonic()
        earlier = self._listeners.take_failure()
        future: Future[Checkpoint] = Future()
        future.set_running_or_notify_cancel()
        with save.snapshot.holding():
            if self._background:
                self._start(lambda: self._write(save, future, taken, is_needed))
            else:
                self._write(save, future, taken, is_needed)
        self.metrics.blocked.observe(time.monotonic() - started)
        if earlier:  # Raised only now, so that a listener's fault costs no checkpoint.
            raise earlier
        if not self._background:
            self.wait()
        return future

    @in_use
    def warm(self, state: State) -> None:
        """Prepares the buffer for this state in the background, so that its first save is fast."""
        self._require_open()
        self._join()
        self._watch_optimizers(state)
        self._start(self._pipeline.warm(state))

    def finish_copy(self) -> None:
        """Waits for an overlapped copy. The optimizers' steps call this by themselves."""
        while save := self._unsettled:
            started = time.monotonic()
            if save.snapshot.is_deferred:
                save.snapshot.settle()
            if save.survey.mistaken():  # The writer has to read those tensors after all.
                self._join()
            if self._unsettled is save:  # A signal's handler may have saved meanwhile.
                self._unsettled = None
            self.metrics.blocked.extend_last(time.monotonic() - started)

    def wait(self, *, retake: Callable[[], object] | None = None) -> None:
        """Returns once the last save is durable, or raises its failure.

        If it was dropped, since the state changed under it, `retake` is called to save again.
        """
        self._join()
        if retake and self._was_overtaken:
            retake()
            self._join()
        if self._failure:
            self._raise_failure()
        if failure := self._listeners.take_failure():
            raise failure

    def pin(self, step: int | Iterable[int] | None) -> None:
        """Keeps this step, or these, whatever `keep` says, in place of any pinned before."""
        self._require_open()
        is_one = hasattr(step, "__index__") and not getattr(step, "ndim", 0)
        steps: list[Any] = [] if step is None else [step]
        if isinstance(step, Iterable) and not is_one:
            steps = list(step)
        for one in steps:
            require_count("step", one, least=0)
        self._pinned = frozenset(map(operator.index, steps))
        if self._owner:
            self._owner.pin(self._pinned)

    def retire(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Deletes these checkpoints now. A reader that holds one can still finish with it."""
        self._require_open()
        retired = self._places.checkpoints_among(checkpoints)
        self._join()
        if any(checkpoint.step == self._last_step for checkpoint in retired):
            self._last_step = None
        self._newest_step = None
        self._pipeline.start_over()
        self._places.retire({checkpoint.save_id for checkpoint in retired if checkpoint.save_id})

    def set_aside_after(self, step: int) -> None:
        """Ends the history at `step`: later checkpoints are moved aside, in the mirror too."""
        self._require_open()
        self._join()
        self._last_step = self._newest_step = None
        self._pipeline.start_over()
        if self._owner:
            self._places.abandon_after(step)

    def close(self, *, outcome: Outcome = "finished") -> None:
        """Waits for the last save, and for the mirror to have it. Then frees the directory.

        Followers end after a `"finished"` writer. After any other, they wait for the next one.
        """
        require_choice("outcome", outcome, get_args(Outcome))
        if self._closed:
            return
        self._join()
        self._closed = True
        self._tenancy.end()
        self._finalizer.detach()
        self._watches.close()
        self._rnn_hooks.close()
        with ExitStack() as stack:
            stack.callback(self._ranks.close)
            stack.callback(self._writing_ranks.close)
            ending: Outcome = "failed" if self._failure else outcome
            if ending == "stopped":
                stack.callback(self._places.leave_together, self._ranks)
            stack.callback(self._listeners.guard, lambda: self._places.release(ending))
            stack.callback(self._pipeline.buffer.release)
            if self._owner and ending == "finished":
                self._listeners.guard(self._owner.check_last_saves)
            self._listeners.guard(lambda: self._places.close_mirror(ending))
            if not self._failure:
                self._prune(thorough=True, is_final=outcome == "finished")
            self._listeners.notify("end", self._durable_step)
        self.wait()

    def __enter__(self) -> Self:
        self._tenancy.__enter__()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._tenancy.__exit__()
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return self.close()
        try:
            self.close(outcome="failed" if isinstance(error, Exception) else "stopped")
        except Exception as failure:
            if failure is not error:  # What ended the loop stays the error that the caller sees.
                error.add_note(f"Closing the checkpointer failed too: {failure}")
        return None

    def _leave(self) -> None:
        self.close(outcome="stopped")  # So that followers wait for the next writer.

    def _prune(self, *, thorough: bool = False, is_final: bool = False) -> None:
        def prune(owner: DirectoryOwner) -> None:
            if self.checks_metric:
                owner.check_metric(is_final=is_final)
            owner.prune(thorough=thorough)

        if self._owner:
            self._listeners.guard(partial(prune, self._owner))

    def _has_passed_multiple(self, step: int, interval: int) -> bool:
        """A step may advance by more than 1, as a count of tokens does, and so skip a multiple."""
        previous = step if self._previous_step is None else self._previous_step
        if step % interval == 0 or step // interval > previous // interval:
            return True
        self._previous_step = int(step)  # A tensor that counts the steps changes in place.
        return False

    def _require_in_order(self, step: int) -> None:
        if not self._in_order:
            return
        # Whether ranks ask mustn't depend on the step, in which they may wrongly differ.
        if (newest := self._newest_step) is None or (step < newest and self._ranks.size == 1):
            newest = self._ranks.on_first(lambda: self._owner.newest_step if self._owner else None)
        require(
            newest is None or step >= newest,
            f"{self._root} already holds the later step {newest}, so a resume would pass over step "
            f"{step}, and Keep would delete it first. To go on from there, call resume(state) and "
            "count from the step that it returns. To go back, call resume(state, step=…). For a "
            "new run, use another directory.",
        )

    def _watch_optimizers(self, state: State) -> None:
        """Hooks the optimizers early, since a copy overlaps only after a step has been seen."""
        check_state(state)
        self._has_seen_state = True
        index = StateIndex(state)
        for module in index.modules.values():
            buffers.note_as_built(module)
            self._rnn_hooks.enter_context(cuda.resumable_rnn_dropout(module))
        if self._overlap != "none" and not self._closed:
            for optimizer in index.optimizers:
                self._watches.add(optimizer)

    def _following(self, state: State) -> State:
        if self._epochs:
            self._epochs.follow(state)
        return state

    def _seconds_left(self, pace: Pace, step: int) -> float:
        now, is_writing = time.monotonic(), self._worker and not self._worker.has_ended
        done = None if is_writing else (self.metrics.blocked.last, self.metrics.written.last)
        pace.note_step(step, now, done)
        # Behind a write that hangs no save would ever be due, and nobody would notice.
        written = self.metrics.written
        patience = max(60.0, 10 * written.last) if written.count else 1800.0
        return (
            0.0 if is_writing and now - self._last_saved_at > patience else pace.seconds_left(now)
        )

    @property
    def _was_overtaken(self) -> bool:
        return isinstance(self._failure, OvertakenError)

    def _write(self, save: Save, future: Future[Checkpoint], taken: float, is_needed: bool) -> None:
        try:
            checkpoint = self._commit(save, is_needed)
        except Exception as error:
            # The caller of an interrupted save has had its exception, and may want to save again.
            was_heard = save.snapshot.was_interrupted and self._ranks.size == 1
            self._failure, self._failure_raised = error, was_heard
            self._last_step = None if was_heard else self._last_step
            future.set_exception(error)
            # The failure is stored first, since logging may fail on the same full disk.
            if self._background:
                with suppress(OSError):
                    if self._was_overtaken:
                        logger.trouble("%s The next save takes its place, with no overlap.", error)
                    else:
                        logger.failure("%s", error)
            return
        except BaseException:  # Ctrl-C in a foreground save.
            self._last_step = None
            raise
        self.metrics.written.observe(time.monotonic() - taken)
        self.metrics.sizes[checkpoint.nbytes] += 1
        self.metrics.training_time_saved += taken - self._protected_until
        self._protected_until, self._durable_step = taken, save.step
        self._listeners.notify("after_save", save.step, checkpoint)
        future.set_result(checkpoint)
        self._prune()
        self._places.after_save()

    def _commit(self, save: Save, is_needed: bool) -> Checkpoint:
        """Returns once the checkpoint is durable on every rank."""
        owner, ranks, nodes = self._owner, self._writing_ranks, self._places.nodes
        written = (f.size for f in save.plan.files if f.label not in save.survey.unchanged)
        needed = sum(written) * ranks.size
        try:
            if owner:
                owner.make_room(needed)
            with nodes.staging(save.step):
                checkpoint = self._pipeline.finish(save, ranks, owner, partial(nodes.gather, ranks))
        except BaseException as error:
            # A rank that no longer answers may still be writing, so its files must stay marked as
            # unfinished.
            if owner and not ranks.lost_touch:
                with suppress(OSError, MilepostError):  # The next writer clears what stays.
                    owner.clear_failed_save(save.step)
                    # A quota doesn't show in the free space, so only a failure tells of it.
                    if isinstance(error, OSError) and error.errno == errno.EDQUOT:
                        owner.make_room(needed, is_over_quota=True)
            if not isinstance(error, Exception):
                raise
            failure = explain_failure(error, save, self._root)
            if is_needed and isinstance(failure, OvertakenError):
                failure = SaveError(*failure.args)
            raise failure from error
        if owner:
            owner.note_save(checkpoint)
        return checkpoint

    def _start(self, work: Callable[[], None]) -> None:
        self._worker = WaitableThread(work, "milepost-writer")
        if not self._worker.start():
            work()

    def _join(self) -> None:
        if self._worker:
            if self._worker.is_current:
                return
            self._worker.wait()
        self._worker = self._unsettled = None

    def _raise_failure(self) -> None:
        assert self._failure is not None
        # Here rather than on the writer's thread, so that all ranks agree on what is due.
        self._failure_raised = True
        self._last_step = self._newest_step = None
        raise self._failure

    def _require_open(self) -> None:
        self._tenancy.require_not_taken()
        require(not self._closed, f"The checkpointer of {self._root} is closed.")


def _release_unclosed(buffer: Buffer, places: Places) -> None:
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    buffer.release()
    places.abandon("failed" if crashed else "finished")
