"""Writes the `.ckpt` files that ModelCheckpoint asks for, attached to Milepost's saves.

A file holds what Lightning has dumped at that moment. It is written in the background, and gets
its name once it is durable. Each checkpoint holds the table of the names that are in use. A file
that Lightning removes only loses its name, and then stays for as long as retention has a reason.
A file of another `dirpath` is attached out of sight, and that directory gets a copy.
"""

from __future__ import annotations

import os
import pickle
import time
import weakref
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import milepost as mp
from milepost.checkpoint import (
    Attachments,
    CheckpointWriter,
    is_attached_item,
    is_item_name,
    names_used_by,
    place_of,
    spans_in_torch_file,
    step_of,
    torch_image,
    walk,
)
from milepost.integrations.common import is_remote, note_unsealed, replaced, wrapping
from milepost.integrations.lightning import internals
from milepost.integrations.lightning.state import contents, hyperparameters
from milepost.lifecycle.life_cycle import LifeCycle
from milepost.runtime.callers import is_users_module
from milepost.storage import Location, links, locate
from milepost.tensors.dtensors import is_dtensor

if TYPE_CHECKING:
    import lightning.pytorch as pl

Stock = Callable[..., Any]

_UNASKED = "resume-step="
"""Starts the name of a file that is saved for `every`, for a signal or at the end."""
_LOOKS_AT_FILES = frozenset(
    (
        *("best_model_path", "kth_best_model_path", "last_model_path", "best_k_models", "dirpath"),
        *("checkpoint_callback", "checkpoint_callbacks", "listdir", "glob", "iterdir"),
    )
)
"""A callback or a module whose code has such a name gets each file before the training goes on."""

_open: weakref.WeakSet[HostFiles] = weakref.WeakSet()


def find(path: Any) -> mp.Checkpoint | None:
    """The checkpoint of a file or a folder, or a directory's newest. None for any other file."""
    if not isinstance(path, str | os.PathLike) or str(path).startswith(("http://", "https://")):
        return None
    place = str(path).rstrip("/") if is_remote(path) else links.resolve(os.path.expanduser(path))
    location = locate(place)
    if (location / "manifest.json").exists() or is_attached_item(location):
        return mp.Checkpoint(place)
    if location.exists():
        return newest_in(place) if location.names() else None
    # On a new machine or in a bucket, the name may be only in the table.
    for checkpoint in reversed(found := mp.checkpoints(location.parent)):
        if checkpoint.save_id and contents.is_ours(checkpoint):
            step = record_of(checkpoint)["names"].get(place)
            return next((one for one in found if one.step == step), None)
    return None


def find_unless_a_file(path: Any) -> mp.Checkpoint | None:
    """As `find`, but None for a file that the host can read, once any that is coming is there."""
    for files in list(_open):
        files.catch_up()
    if not isinstance(path, str | os.PathLike) or str(path).startswith(("http://", "https://")):
        return None
    location = locate(path)
    is_file = location.exists() and not location.names() and not _is_link_to_a_folder(path)
    return None if is_file else find(path)


def read_or_find(path: Any, read: Callable[[Any], Any]) -> Any:
    """Has the host `read` a file. Returns its checkpoint if the host declines its pickles."""
    try:
        return read(path)
    except pickle.UnpicklingError:
        if checkpoint := find(path):
            return checkpoint
        raise


def newest_in(directory: str) -> mp.Checkpoint | None:
    """Returns the directory's checkpoint with the highest step, or None."""
    found = mp.checkpoints(directory) if (locate(directory) / ".milepost").exists() else []
    return next(reversed(found), None)


def record_of(checkpoint: mp.Checkpoint) -> dict[str, Any]:
    """Returns a checkpoint's `run` part, with its paths set to where the checkpoint lies now."""
    record: dict[str, Any] = {"links": {}, "earlier_steps": []} | checkpoint.load("run")["run"]
    for key in ("names", "savers", "links"):
        record[key] = contents.with_directory(record[key], contents.directory_of(checkpoint))
    return record


def go_back(cycle: LifeCycle, step: int) -> None:
    """Sets the later checkpoints aside. Their files keep their names too, as under the host."""
    owner, spares = cycle.writer.owner, dict[Location, Location]()
    later = [save.step for save in owner.saves() if save.step > step] if owner else []
    note_unsealed(cycle, max(later, default=step))
    for manifest in filter(None, map(owner.manifest_with_items, later)) if owner else ():
        for item in manifest.items:
            home, out = manifest.places_of(item)
            spare = cycle.run.own / f"spare-{len(spares)}"
            with suppress(OSError):  # Without hard links, it is only where it is set aside.
                if not (home.exists() or item.startswith(_UNASKED)):
                    spare.remove()
                    out.share_as(spare)
                    spares[spare] = out
    cycle.go_back(step)
    for spare, out in spares.items():
        spare.move_to(out)


def _is_link_to_a_folder(path: object) -> bool:
    """Whether this name stands for a checkpoint's own folder, as it has no file."""
    return step_of(Path(links.target_of(str(path)) or "").name) is not None


class HostFiles:
    """Takes one fit's calls to save, link and remove. It is one of the writer's listeners.

    `steps` has the step of each name that is in use, and `links` the target of each link.
    """

    def __init__(self, trainer: pl.Trainer, directory: str) -> None:
        self.steps: dict[str, int] = {}
        self.links: dict[str, str] = {}
        self.have_changed = self.has_gone_back = False
        self.dumped: contents.Dump | None = None
        """What Lightning has dumped at this step, unless a user's code has run since."""
        self.host_seconds = 0.0
        self._trainer, self._directory = trainer, directory
        self._attachments: Attachments | None = None
        self._removed: set[str] = set()
        self._to_do: list[Callable[[], object]] = []
        """What rank 0 does to names, once the next save is durable."""
        self._due: list[Callable[[], object]] = []
        self._hidden_name: str | None = None
        self._is_unasked = False

    def start(self, cycle: LifeCycle, stack: ExitStack) -> None:
        """Takes over the host's handling of files, until `stack` closes."""
        trainer, self._cycle, self._writer = self._trainer, cycle, cycle.writer
        savers, io = contents.savers_of(trainer), trainer.strategy.checkpoint_io
        self._is_hosts_io = not internals.is_plain_io(io) or contents.is_left_to_the_host(trainer)
        kinds = map(type, [*internals.callbacks_of(trainer), trainer.lightning_module])
        own = (base for kind in kinds for base in kind.__mro__ if is_users_module(base.__module__))
        self._is_awaited = (
            any(map(internals.uploads_checkpoints, trainer.loggers))
            or any(map(internals.handles_files_itself, savers))
            or any(_LOOKS_AT_FILES & names_used_by(base) for base in own)
        )
        stack.enter_context(wrapping(trainer, "save_checkpoint", self._save))
        stack.enter_context(wrapping(trainer.strategy, "remove_checkpoint", self._remove))
        for saver in savers:
            stack.enter_context(internals.wrapped(saver, "exists", self._exists))
            stack.enter_context(internals.wrapped(saver, "link", self._link))
        stack.push(self._end)
        _open.add(self)
        if self._writer.owner:
            self._repair_names(self._writer)

    def save_unasked(self, *, is_hidden: bool) -> None:
        """Has the host dump a file for a save of Milepost's own, unless it has one of this step."""
        if self._attachments or (
            self._is_hosts_io and not contents.is_left_to_the_host(self._trainer)
        ):
            return
        path = f"{self._directory}/{_UNASKED}{self._trainer.global_step}.ckpt"
        self._hidden_name = path if is_hidden else None
        with replaced(self, "_is_unasked", True):
            self._trainer.save_checkpoint(path, False)

    def flush(self) -> None:
        """Copies the files that the savers have just asked for, before anything else can run."""
        if self._attachments:
            started = time.monotonic()
            with self._cycle.saving():
                self._attachments.start()
            self.host_seconds += time.monotonic() - started

    @property
    def awaits_its_save(self) -> bool:
        """Whether there is a file that holds live tensors, which the step's save may refer to."""
        return self._attachments is not None

    def note_users_code(self) -> None:
        """Call it before code that may change what has been dumped."""
        if self._attachments:
            self.flush()
            self._attachments.watch()
        self.dumped = None

    def take(self) -> str | None:
        """Leaves the files to the writer's next save, and returns the name of a complete one."""
        attachments, step = self._attach(), self._trainer.global_step
        self._attachments = None
        complete = attachments.items[-1] if attachments.items else None
        names = [name for name, other in self.steps.items() if other == step]
        attachments.kept = set(filter(None, map(self._item, names)))
        for name in filter(self._is_elsewhere, set(names) - self.links.keys()):
            if self._item(name) not in attachments.items:  # It is of an earlier save of this step.
                self._attach_written(attachments, name)
        return complete

    def catch_up(self) -> None:
        """Returns once each file that the host has saved so far has its name."""
        if not self._attachments:
            self._writer.wait_unless_dropped()
        elif self._cycle.ranks.size == 1:
            self._show(self._attachments)

    def before_save(self, _step: int) -> None:
        self._due, self._to_do, self.have_changed = self._to_do, [], False

    def after_save(self, _step: int, _checkpoint: mp.Checkpoint) -> None:
        """On the writer's thread, so nothing is replaced or removed before its successor exists."""
        for action in self._due if self._trainer.is_global_zero else ():
            action()

    def _item(self, path: object) -> str | None:
        """The name under which a file can be attached, if it can."""
        if self._is_elsewhere(path):
            return f"{zlib.crc32(os.fsencode(str(path))):08x}-{os.path.basename(str(path))}"
        name = str(path).removeprefix(f"{self._directory}/")
        return name if name != str(path) and is_item_name(name) else None

    def _is_elsewhere(self, path: object) -> bool:
        """Whether this is a plain file of another `dirpath`, and both of those are local."""
        is_plain = not (self._is_hosts_io or is_remote(path) or is_remote(self._directory))
        return (
            is_plain
            and os.path.isabs(str(path))
            and not Path(str(path)).is_relative_to(self._directory)
        )

    def _attach_written(self, attachments: Attachments, path: str) -> None:
        """Attaches a file that lies in another `dirpath` already."""
        if self._trainer.is_global_zero and os.path.isfile(path):
            attachments.borrow(str(self._item(path)), locate(path))

    def _attach(self) -> Attachments:
        step = self._trainer.global_step
        if self._attachments and self._attachments.step != step:  # It was saved in mid-step.
            self._show(self._attachments)
            self._attachments = None
        if not self._attachments:
            self._attachments = self._writer.attach(step, is_hosted=True)
        return self._attachments

    def _show(self, attachments: Attachments) -> None:
        note_unsealed(self._cycle, attachments.step)
        attachments.move_out_now(attachments.to_move_out)

    def _save(self, stock: Stock, filepath: Any, *rest: Any, **keywords: Any) -> None:
        trainer, started = self._trainer, time.monotonic()
        savers = contents.savers_of(trainer)
        named = (
            p for s in savers for p in (s.last_model_path, s.best_model_path, *s.best_k_models)
        )
        if not (self._is_unasked or filepath in named):
            self.flush()
            stock(filepath, *rest, **keywords)
            return
        if not self._is_unasked:
            self.steps[filepath], self.have_changed = trainer.global_step, True
            self._removed.discard(filepath)
        with self._cycle.saving(), ExitStack() as stack:
            attachments = self._attach()
            is_deferred = bool(self._item(filepath)) and not (self._is_hosts_io or self._is_awaited)
            is_deferred |= self._is_unasked and not self._is_hosts_io
            if contents.is_sharded(trainer):
                is_deferred = is_deferred and self._ranks_can_fill_a_file(attachments)
                if is_deferred:
                    stack.enter_context(contents.without_a_gather(trainer))
            write = partial(self._write, attachments, is_deferred)
            stack.enter_context(wrapping(trainer.strategy, "save_checkpoint", write))
            stock(filepath, *rest, **keywords)
        self.host_seconds += time.monotonic() - started
        # With manual optimization, ModelCheckpoint may swap the weights around its saves.
        if not trainer.lightning_module.automatic_optimization:
            self.note_users_code()

    def _ranks_can_fill_a_file(self, attachments: Attachments) -> bool:
        trainer = self._trainer
        states = [
            trainer.lightning_module.state_dict(),
            *(o.state_dict() for o in trainer.optimizers),
        ]
        tensors = (value for _, value in walk(states) if is_dtensor(value))
        can = self._writer.ranks_share_a_disk and all(map(attachments.shards.can_fill, tensors))
        return not self._cycle.ranks.largest([not can])[0]

    def _write(
        self,
        attachments: Attachments,
        is_deferred: bool,
        stock: Stock,
        checkpoint: dict[str, Any],
        filepath: Any,
        **options: Any,
    ) -> None:
        trainer, item = self._trainer, self._item(filepath)
        self.dumped = (
            contents.Dump(trainer, checkpoint) if "optimizer_states" in checkpoint else None
        )
        checkpoint, image = hyperparameters.without_their_secrets(checkpoint), None
        if is_deferred and contents.is_sharded(trainer):
            checkpoint = attachments.shards.with_stand_ins(checkpoint)
        if is_deferred and trainer.is_global_zero and not any(options.values()):
            image = torch_image(checkpoint)
        module = trainer.lightning_module
        attachments.note_weights(module.parameters(), module.buffers())
        if item and item not in attachments.items:
            attachments.items.append(item)
        has_image = item and self._cycle.ranks.broadcast(bool(image), 0)
        if (is_elsewhere := self._is_elsewhere(filepath)) or not has_image:
            note_unsealed(self._cycle, trainer.global_step)
        if item and has_image:
            attachments.hidden |= {item} if is_elsewhere or filepath == self._hidden_name else set()
            attachments.elsewhere |= {item: locate(filepath)} if is_elsewhere else {}
            if image:
                attachments.add(item, image)
            return
        if item:
            attachments.make_way_for(item)
        if trainer.is_global_zero and _is_link_to_a_folder(filepath):
            os.unlink(filepath)  # Or the file would land inside the folder that it leads to.
        stock(checkpoint, filepath, **options)
        if is_elsewhere:
            self._attach_written(attachments, filepath)
        is_plain = not (self._is_hosts_io or contents.is_sharded(trainer) or is_remote(filepath))
        if item and is_plain and trainer.is_global_zero and os.path.isfile(filepath):
            attachments.note_written(item, spans_in_torch_file(filepath, checkpoint))

    def _remove(self, stock: Stock, filepath: Any) -> None:
        self.steps.pop(filepath, None)
        self.links.pop(filepath, None)
        self._removed.add(filepath)
        item, attachments = self._item(filepath), self._attachments
        if self._is_hosts_io or not attachments:
            self._writer.wait_unless_dropped()
            stock(filepath)
            return

        def remove() -> None:
            assert self._writer.owner
            if _is_link_to_a_folder(filepath):
                os.unlink(filepath)
            elif filepath in self._removed and (
                not item or self._is_elsewhere(filepath) or not self._writer.owner.take_back(item)
            ):
                stock(filepath)

        if item in attachments.items:  # It was saved at this very step.
            attachments.items.remove(str(item))
        if self._is_awaited and self._trainer.is_global_zero:
            remove()
        else:
            self._to_do.append(remove)

    def _link(self, stock: Stock, trainer: pl.Trainer, filepath: str, linkpath: str) -> None:
        if filepath not in self.steps or filepath == linkpath:
            stock(trainer, filepath, linkpath)
            return
        self.have_changed |= self.links.get(linkpath) != filepath
        self.links[linkpath], self.steps[linkpath] = filepath, self.steps[filepath]
        if self._is_awaited or self._is_hosts_io:
            stock(trainer, filepath, linkpath)
        else:
            self._to_do.append(partial(_make_link, linkpath, filepath))

    def _exists(self, stock: Stock, filepath: str, trainer: pl.Trainer) -> bool:
        is_file = stock(filepath, trainer) and filepath not in self._removed
        is_leftover = trainer.strategy.broadcast(_is_link_to_a_folder(filepath))
        return filepath in self.steps or (is_file and not is_leftover)

    def _repair_names(self, writer: CheckpointWriter) -> None:
        """A kill, a damaged checkpoint or a mirror may have left them at odds with the table."""
        assert writer.owner
        folders = {}
        # A run that has been moved still has the old names of its other directories' files.
        savers = contents.savers_of(self._trainer)
        homes = (f"{self._directory}/", *(f"{saver.dirpath}/" for saver in savers))
        current = {name: step for name, step in self.steps.items() if name.startswith(homes)}
        for home in filter(self._is_elsewhere, homes):  # A kill may have left half a copy.
            locate(home).clear_partial_writes()
        stale = (name for name in current if self.has_gone_back or not os.path.exists(name))
        elsewhere = {self._item(name): name for name in filter(self._is_elsewhere, stale)}
        for checkpoint in mp.checkpoints(self._directory):
            folders[checkpoint.step] = str(checkpoint.location.path)
            manifest = writer.owner.manifest_with_items(checkpoint.step)
            for item in manifest.items if manifest else ():
                step = self.steps.get(f"{self._directory}/{item}")
                if manifest and step == checkpoint.step:
                    writer.owner.move_out(manifest, [item])
                elif step is None and not item.startswith(_UNASKED) and self.steps:
                    writer.owner.take_back(item)
                if manifest and self.steps.get(elsewhere.get(item, "")) == checkpoint.step:
                    place_of(manifest, item).copy_to(locate(elsewhere[item]))
        for name, step in current.items() if not is_remote(self._directory) else ():
            if step not in folders and _is_link_to_a_folder(name):
                os.unlink(name)
            elif step in folders and (name in self.links or self._has_no_file(name, step)):
                _make_link(name, self.links.get(name, folders[step]))

    def _has_no_file(self, name: str, step: int) -> bool:
        """Whether a name must lead to its step's folder, which then has all that a file would."""
        assert self._writer.owner
        is_outside = not (is_remote(name) or name.startswith(f"{self._directory}/"))
        has_none = is_outside or not self._writer.owner.manifest_with_items(step)
        return has_none and (_is_link_to_a_folder(name) or not os.path.exists(name))

    def _end(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _open.discard(self)
        if not error or self._cycle.ranks.size > 1 or isinstance(error, mp.Interrupted):
            return
        # The stock trainer would have left its files, and may now save another for the exception.
        self._writer.wait_unless_dropped()
        if self._attachments:
            self._show(self._attachments)
        for saver in contents.savers_of(self._trainer):
            if getattr(saver, "save_on_exception", False) and self._writer.owner:
                note_unsealed(self._cycle, self._trainer.global_step)
                self._writer.owner.take_back(self._item(saver.last_model_path) or "")


def _make_link(name: str, target: str) -> None:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    links.make_link(Path(name), os.path.relpath(target, Path(name).parent.resolve()))
