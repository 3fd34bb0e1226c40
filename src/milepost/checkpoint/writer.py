"""The one writer of a directory of checkpoints, which saves states and restores the newest.

This is the store's front for writing. It knows nothing of steps that don't save, of signals or of
logs: `milepost.lifecycle` adds those for a training loop. Exports use it bare.
"""

from __future__ import annotations

import operator
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, get_args

import torch

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.format import names
from milepost.checkpoint.metrics import CheckpointMetrics
from milepost.checkpoint.mirror.destinations import Destinations
from milepost.checkpoint.mirror.target import MirrorTarget
from milepost.checkpoint.policy import Keep, Overlap
from milepost.checkpoint.save.attachments import AttachedRing, Attachments
from milepost.checkpoint.save.commit import Save, explain_failure, open_folder
from milepost.checkpoint.save.overlap import StepHooks
from milepost.checkpoint.save.pipeline import SavePipeline, SaveRequest
from milepost.checkpoint.save.pretrained import Pretrained
from milepost.checkpoint.save.staging import StagingBuffer
from milepost.checkpoint.state.parts import StateIndex, check_state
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
from milepost.storage.failures import is_over_quota

logger = Logger(__name__)


State = Mapping[str, Any]
Outcome = Literal["finished", "stopped", "failed"]


class _Listeners:
    """Calls the user's listeners, and keeps a failure for later, so that it costs no checkpoint."""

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


class CheckpointWriter:
    """Holds a directory's lock, saves states there in the background, and restores the newest.

    A save first copies the state, and then writes the copy on a thread. Leaving the `with` block
    waits for that, and raises its error. The arguments are those of `milepost.Checkpointer`,
    except that `mirror` has been located already.
    """

    def __init__(
        self,
        directory: Place,
        *,
        keep: Keep = Keep(),  # noqa: B008
        listeners: Iterable[object] = (),
        background: bool = True,
        overlap: Overlap = "none",
        label: str = "checkpoint",
        collective: bool = True,
        memory: int | None = None,
        mirror: MirrorTarget | None = None,
        in_order: bool = True,
    ) -> None:
        require(isinstance(keep, Keep), "keep must be like Keep(last=3).")
        require_choice("overlap", overlap, get_args(Overlap))
        require_count("memory", memory, optional=True)
        self.metrics = CheckpointMetrics(label)
        self.resumed: Checkpoint | None = None
        self.checks_metric = True
        """Whether a `Keep.metric` that the scores refute raises. A Trainer checks it itself."""
        self._listeners = _Listeners(listeners)
        self._background = background
        self._overlap: Overlap = overlap if background else "none"
        self._worker: WaitableThread | None = None
        self._unsettled: Save | None = None
        """The save in flight, while it still relies on tensors that the next step will write."""
        self._may_need_retake = False
        self._pinned, self._ranked_metric = frozenset[int](), keep.best and keep.metric
        self._step_hooks = StepHooks(self.finish_copy, only_on_gpus=overlap == "auto")
        self._failure: Exception | None = None
        self._failure_raised = False
        self._last_step: int | None = None
        self._in_order = in_order
        self._newest_step: int | None = None
        """The directory's, as every rank knows it. None where rank 0 must be asked."""
        self._durable_step = 0
        self._protected_until = time.monotonic()
        self._closed = False
        end_with_launcher()
        self._root = locate(directory)
        self._destinations = destinations = Destinations(self._root, mirror)
        # The loop and the writing thread run at the same time, so each has a channel of its own.
        with ExitStack() as stack:
            self.ranks = stack.enter_context(closing(Ranks(alone=not collective, watched=True)))
            """The channel of the loop's thread, which its caller may use too."""
            self._writing_ranks = stack.enter_context(closing(Ranks(alone=not collective)))
            stack.callback(destinations.abandon, "failed")
            destinations.open(self._writing_ranks, keep, label)
            own_root = destinations.nodes.writing_root
            self._pipeline = SavePipeline(own_root, memory, self.ranks.rank, self.ranks.size)
            stack.pop_all()
        self._attached_ring = AttachedRing(memory, self.ranks.size)
        self._attached_ring.buffer.sibling = self._pipeline.buffer
        self._pipeline.buffer.sibling = self._attached_ring.buffer
        self._attachments: Attachments | None = None
        """Those that have been begun, and that no save has taken yet."""
        self._owner = destinations.owner
        if self._owner:
            notify = partial(self._listeners.notify, "_before_publishing")
            self._owner.before_publishing = partial(destinations.before_publishing, notify)
        self._finalizer = weakref.finalize(
            self, _release_unclosed, self._pipeline.buffer, destinations
        )
        self._listeners.notify("begin")

    @property
    def directory(self) -> Path | str:
        """The directory's path, or its URL."""
        return self._root.path

    @property
    def owner(self) -> DirectoryOwner | None:
        """On rank 0, the hold on the directory. Use it only while no save is in flight."""
        return self._owner

    @property
    def ranks_share_a_disk(self) -> bool:
        """Whether every rank can write into the directory's files."""
        return self._destinations.nodes.share_a_disk

    @property
    def is_writing(self) -> bool:
        """Whether this rank's last save is still being written."""
        return bool(self._worker and not self._worker.has_ended)

    @property
    def last_step(self) -> int | None:
        """The step last saved or resumed. None once that is retired, or a failure is raised."""
        return self._last_step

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
            self.watch_optimizers(state)  # type: ignore[arg-type]
        self._join()
        started = time.monotonic()
        if self._was_overtaken:  # The state that it would have held is given up now.
            self._overlap, self._failure, self._last_step = "none", None, None

        def restore(checkpoint: Checkpoint) -> None:
            def get_state() -> State:
                return state(checkpoint) if callable(state) else state

            checkpoint.restore_among(self.ranks, get_state)

        self.resumed = self._destinations.restore(self.ranks, restore, step)
        self._pipeline.start_over(self.resumed)
        self._newest_step = None
        if self.resumed is None:
            return 0
        self._last_step = self._durable_step = self.resumed.step
        self._protected_until = time.monotonic()
        self.metrics.read.observe(self._protected_until - started)
        return self.resumed.step

    def needs_retake(self) -> bool:
        """Whether the last save was dropped, since the state changed under it.

        That is so from when it is known until the next save. All ranks must ask together.
        """
        if not self._may_need_retake:
            return False
        is_writing_anywhere, was_dropped = self.ranks.largest(
            [self.is_writing, self._was_overtaken]
        )
        self._may_need_retake = bool(is_writing_anywhere or was_dropped)
        return bool(was_dropped)

    def attach(self, step: int, *, is_hosted: bool) -> Attachments:
        """Begins the next save with files in other tools' formats, once the last one is over.

        Add those to the result, and then call `save` or `drop_attachments`. With `is_hosted` they
        go into the directory, and otherwise into the checkpoint's folder.
        """
        self.drop_attachments()
        step = self._prepare(step)
        folder = self._root / names.folder_name(step)

        def begin() -> str:
            assert self._owner
            self._owner.begin_attaching(step)
            try:
                open_folder(folder, save_id := names.new_id())
            except OSError as error:
                raise SaveError(f"Step {step} wasn't saved to {self._root}: {error}") from error
            return save_id

        save_id = self.ranks.on_rank_zero(begin)
        self._attachments = Attachments(
            folder, save_id, self._attached_ring, self.ranks, self._owner, is_hosted=is_hosted
        )
        return self._attachments

    def drop_attachments(self) -> None:
        """Gives up what `attach` has begun. Items that have been moved out stay."""
        attachments, self._attachments = self._attachments, None
        if attachments:
            with suppress(Exception):
                attachments.wait()
            if self._owner:
                with suppress(OSError, MilepostError):  # The next writer clears what stays.
                    self._owner.clear_failed_save(attachments.step)

    def _attach_for(self, model: Pretrained | None, step: int) -> Attachments | None:
        """Begins the files with which `from_pretrained` loads the next checkpoint."""
        digest = model.digest_of_file(ranks_share_a_disk=self.ranks_share_a_disk) if model else 0
        most, least = self.ranks.largest([digest, -digest])
        if not model or (model.needs_a_file and not 0 < most == -least):
            return None
        if model.needs_a_file:
            attachments = self.attach(step, is_hosted=False)
        else:  # Nothing is written before the commit, so the loop needn't wait for the folder.
            folder, ring = self._root / names.folder_name(step), self._attached_ring
            attachments = Attachments(folder, None, ring, self.ranks, self._owner, is_hosted=False)
        model.add_to(attachments)
        return attachments

    def _prepare(self, step: int) -> int:
        """Waits for the last save, and raises if that has failed or this step can't be saved."""
        self._require_open()
        require_count("step", step, least=0)
        step = operator.index(step)
        require(step < 1 << 63, "step must fit in 63 bits.")
        self._join()
        if self._was_overtaken:
            self._overlap, self._newest_step = "none", None
        elif self._failure and not self._failure_raised:
            self._raise_failure()
        self._require_in_order(step)
        return step

    def save(
        self, step: int, state: State, metrics: Mapping[str, Any] | None = None
    ) -> Future[Checkpoint]:
        """Takes a snapshot, once the previous save is over. The future resolves when durable."""
        started = time.monotonic()
        attachments, step = self._attachments, self._prepare(step)
        self._listeners.notify("before_save", step)
        model = None if attachments else Pretrained.within(state)
        attachments = attachments or self._attach_for(model, step)
        # A host has named its files already, so such a save can't be dropped and taken again.
        overlap = "none" if attachments and attachments.is_hosted else self._overlap
        will_wait = self._step_hooks.will_wait
        # No later step can stand in for one that is pinned, or that may be the best.
        is_ranked = isinstance(metrics, Mapping) and self._ranked_metric in metrics
        is_needed = is_ranked or step in self._pinned
        may_assume = overlap != "none" and not is_needed
        request = SaveRequest(
            step, time.time(), state, metrics or {}, overlap, will_wait, may_assume, attachments
        )._replace(whole_part=model.part if model else None)
        try:
            if attachments:
                attachments.start()
            save = self._pipeline.begin(request, self.ranks)
        except BaseException:
            if model:
                self.drop_attachments()
            raise
        self._attachments = None
        self._unsettled = save if save.snapshot.is_deferred or save.steady.is_assumed else None
        self._may_need_retake = save.may_be_overtaken or self.ranks.size == 1
        self._failure, self._last_step, self._newest_step = None, step, step
        taken = time.monotonic()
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

    def warm(self, state: State) -> None:
        """Prepares the buffer for this state in the background, so that its first save is fast."""
        self._require_open()
        self._join()
        self.watch_optimizers(state)
        self._start(self._pipeline.warm(state))

    def warm_attachments(self, tensors: Sequence[torch.Tensor]) -> None:
        """As `warm`, for saves whose attached files will hold these tensors."""
        self._join()
        if tensors and not self._attachments:
            self._start(self._attached_ring.warm(tensors))

    def watch_optimizers(self, state: State) -> None:
        """Hooks the state's optimizers early, since a copy overlaps only after a step is seen."""
        check_state(state)
        if self._overlap != "none" and not self._closed:
            for optimizer in StateIndex(state, with_tensors=False).optimizers:
                self._step_hooks.add(optimizer)

    def finish_copy(self) -> None:
        """Waits for an overlapped copy. The optimizers' steps call this by themselves."""
        while save := self._unsettled:
            started = time.monotonic()
            if save.snapshot.is_deferred:
                save.snapshot.settle()
            if save.steady.mistaken():  # The writer has to read those tensors after all.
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

    def wait_unless_dropped(self) -> None:
        """As `wait`, for a caller that is about to save again or to give up the saved step."""
        with suppress(OvertakenError):
            self.wait()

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
        retired = self._destinations.checkpoints_among(checkpoints)
        self._join()
        if any(checkpoint.step == self._last_step for checkpoint in retired):
            self._last_step = None
        self._newest_step = None
        self._pipeline.start_over()
        self._destinations.retire(
            {checkpoint.save_id for checkpoint in retired if checkpoint.save_id}
        )

    def set_aside_after(self, step: int) -> None:
        """Ends the history at `step`: later checkpoints are moved aside, in the mirror too."""
        self._require_open()
        self._join()
        self._last_step = self._newest_step = None
        self._pipeline.start_over()
        if self._owner:
            self._destinations.abandon_after(step)

    def close(self, *, outcome: Outcome = "finished") -> None:
        """Waits for the last save, and for the mirror to have it. Then frees the directory.

        Followers end after a `"finished"` writer. After any other, they wait for the next one.
        """
        require_choice("outcome", outcome, get_args(Outcome))
        if self._closed:
            return
        self._join()
        self.drop_attachments()
        self._closed = True
        self._finalizer.detach()
        self._step_hooks.close()
        with ExitStack() as stack:
            ending: Outcome = "failed" if self._failure else outcome
            stack.callback(self.ranks.close, is_finished=ending == "finished")
            stack.callback(self._writing_ranks.close)
            if ending == "stopped":
                stack.callback(self._destinations.wait_for_mirror_together, self.ranks)
            stack.callback(self._listeners.guard, lambda: self._destinations.release(ending))
            stack.callback(self._pipeline.buffer.release)
            stack.callback(self._attached_ring.buffer.release)
            if self._owner and ending == "finished":
                self._listeners.guard(self._owner.check_last_saves)
            self._listeners.guard(lambda: self._destinations.close_mirror(ending))
            if not self._failure:
                self._prune(thorough=True, is_final=outcome == "finished")
            self._listeners.notify("end", self._durable_step)
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return self.close()
        try:
            self.close(outcome="failed" if isinstance(error, Exception) else "stopped")
        except Exception as failure:
            if failure is not error:  # What ended the loop stays the error that the caller sees.
                error.add_note(f"Closing the checkpointer failed too: {failure}")
        return None

    def _prune(self, *, thorough: bool = False, is_final: bool = False) -> None:
        def prune(owner: DirectoryOwner) -> None:
            if self.checks_metric:
                owner.check_metric(is_final=is_final)
            owner.prune(thorough=thorough)

        if self._owner:
            self._listeners.guard(partial(prune, self._owner))

    def _require_in_order(self, step: int) -> None:
        if not self._in_order:
            return
        # Whether ranks ask mustn't depend on the step, in which they may wrongly differ.
        if (newest := self._newest_step) is None or (step < newest and self.ranks.size == 1):
            newest = self.ranks.on_rank_zero(
                lambda: self._owner.newest_step if self._owner else None
            )
        require(
            newest is None or step >= newest,
            f"{self._root} already holds the later step {newest}, so a resume would pass over step "
            f"{step}, and Keep would delete it first. To resume there, call resume(state) and "
            "count from the step that it returns. To go back, call resume(state, step=…). For a "
            "new run, use another directory. For one that nobody resumes from, such as that of the "
            "best weights, give in_order=False.",
        )

    @property
    def _was_overtaken(self) -> bool:
        return isinstance(self._failure, OvertakenError)

    def _write(self, save: Save, future: Future[Checkpoint], taken: float, is_needed: bool) -> None:
        try:
            checkpoint = self._commit(save, is_needed)
        except Exception as error:
            # The caller of an interrupted save has had its exception, and may want to save again.
            was_heard = save.snapshot.was_interrupted and self.ranks.size == 1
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
        self._destinations.after_save()

    def _commit(self, save: Save, is_needed: bool) -> Checkpoint:
        """Returns once the checkpoint is durable on every rank."""
        owner, ranks, nodes = self._owner, self._writing_ranks, self._destinations.nodes
        needed = save.new_bytes * ranks.size
        try:
            if owner:
                owner.make_room(needed)
            with nodes.staging(save.step):
                checkpoint = self._pipeline.finish(save, ranks, owner, partial(nodes.gather, ranks))
        except BaseException as error:
            if save.attachments:
                with suppress(Exception):
                    save.attachments.wait()
            # A rank that no longer answers may still be writing, so its files must stay marked as
            # unfinished.
            if owner and not ranks.lost_touch:
                with suppress(OSError, MilepostError):  # The next writer clears what stays.
                    owner.clear_failed_save(save.step)
                    # A quota doesn't show in the free space, so only a failure tells of it.
                    if is_over_quota(error):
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
        require(not self._closed, f"The checkpointer of {self._root} is closed.")


def _release_unclosed(buffer: StagingBuffer, destinations: Destinations) -> None:
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    buffer.release()
    destinations.abandon("failed" if crashed else "finished")
