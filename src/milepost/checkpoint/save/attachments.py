"""Writes the files in other tools' formats that a save has attached, and enters them in a manifest.

They come before the rest of the save, since a host decides their moment, and have a ring and a
thread of their own, so that the rest needn't wait for them. A file is either *added* as an image
and written in the background, or written by its own library and read back for its checksums.
`format/attached` says where they lie, and `extents` finds the state's tensors in them.
"""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import torch

from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.format import attached, chunks, names
from milepost.checkpoint.format.manifest import File, Manifest, checksum, places_of
from milepost.checkpoint.format.tensor_file import aligned
from milepost.checkpoint.save.device_copies import CopyStreams, clones_by_urgency
from milepost.checkpoint.save.extents import ExtentIndex, twins_among
from milepost.checkpoint.save.file_images import Image, Span
from milepost.checkpoint.save.non_finite import count_non_finite
from milepost.checkpoint.save.plan import FileLayout, Slot, TensorSpec
from milepost.checkpoint.save.shards import Shards
from milepost.checkpoint.save.snapshot import Snapshot, Sources
from milepost.checkpoint.save.staging import (
    AT_LEISURE,
    AT_ONCE,
    Chunk,
    CopySchedule,
    StagingBuffer,
    chunks_of,
)
from milepost.device import accelerator
from milepost.runtime.distributed import Ranks
from milepost.runtime.threads import WaitableThread, for_each
from milepost.storage import Location
from milepost.storage.disk import Disk
from milepost.storage.local_files import write_all
from milepost.tensors.dtensors import is_dtensor, local_part
from milepost.tensors.fingerprints import fingerprints

_HEADROOM = 1 << 20
"""What a ring is given beyond the tensors when it is warmed, for the headers and the pickles."""


class AttachedRing:
    """The host memory and the streams through which one writer's attached files pass."""

    def __init__(self, memory: int | None, world_size: int) -> None:
        self.buffer, self.streams = StagingBuffer(memory, world_size), CopyStreams()
        self.has_been_used = False
        """By a second save, the training has shown how much of a GPU's memory it can spare."""

    def warm(self, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
        """Reserves room for these tensors, and returns the slow rest, for a background thread."""
        local = list(map(local_part, tensors))
        self.buffer.reserve(aligned(sum(t.nbytes + 256 for t in local) + _HEADROOM), 0)
        if streams := CopyStreams.distinct(self.streams.of(local)):
            return partial(self.buffer.pin, streams[0].device)
        return self.buffer.touch


class Attachments:
    """The attached files of one save, from `CheckpointWriter.attach` until that save is over.

    A file goes by its path from where the items lie, such as `checkpoint-5/optimizer.pt`. Only rank
    0 needs to tell of its files. Where `shards` are in use, all ranks call `start` together.
    """

    def __init__(
        self,
        folder: Location,
        save_id: str | None,
        ring: AttachedRing,
        ranks: Ranks,
        owner: DirectoryOwner | None,
        *,
        is_hosted: bool,
    ) -> None:
        self.is_begun = save_id is not None
        """Whether the folder is marked for this save. Until then only `derive` can give files."""
        self.save_id, self.is_hosted = save_id or names.new_id(), is_hosted
        self.step = names.step_of(folder.name) or 0
        self.home = folder / names.home_name(self.save_id)
        self.items: list[str] = []
        """The files and folders that are attached. The caller lists them."""
        self.hidden: set[str] = set()
        """Those of the items that stay at home."""
        self.elsewhere: dict[str, Location] = {}
        """For some of the hidden files, a place in another directory that gets a copy of each."""
        self._borrowed: set[str] = set()
        self.kept: set[str] = set()
        """The items of an earlier save of this step that this one takes over."""
        self.omitted: dict[int, Collection[str]] = {}
        """By a module's id, the keys that the save leaves out of it."""
        self.shards = Shards()
        self.derive: Callable[[Mapping[str, Any]], Mapping[str, bytes]] = lambda _: {}
        """Gives more items by name, from the rest of the manifest."""
        self._folder, self._ring, self._ranks, self._owner = folder, ring, ranks, owner
        self._pending: dict[str, Image] = {}
        self._spans: dict[str, list[Span]] = {}
        self._fingerprints: dict[str, list[bytes]] = {}
        self._revisions: dict[str, str] = {}
        """Of the files that their own library has written."""
        self._weights: set[int] = set()
        self._counted: dict[str, list[tuple[int, int, str]]] = {}
        """The offset, the size and the dtype of each span that holds weights."""
        self._written: dict[str, File] = {}
        self._twins: list[tuple[str, str, int]] = []
        self._thread: WaitableThread | None = None
        self._failure: BaseException | None = None

    @property
    def to_move_out(self) -> list[str]:
        """The items that get their names once the manifest exists."""
        return [item for item in self.items if item not in self.hidden]

    def note_weights(self, *weights: Iterable[torch.Tensor]) -> None:
        """Has the non-finite numbers of these tensors counted, for retention."""
        tensors = itertools.chain(*weights)
        stand_ins = (self.shards.stand_in_of(p) if is_dtensor(p) else p for p in tensors)
        self._weights = {
            p.untyped_storage().data_ptr()
            for p in stand_ins
            if p is not None and type(p) in (torch.Tensor, torch.nn.Parameter) and not p.is_sparse
        }

    def add(self, name: str, image: Image) -> None:
        """Has `start` write a file at home. Its tensors mustn't change until then."""
        self._pending[name] = image
        self._note_spans(name, image)

    def note_written(self, name: str, spans: Iterable[Span]) -> None:
        """Tells where the live tensors lie in a file that its own library has just written."""
        self._note_spans(name, spans)
        self._revisions[name] = self._place(name).revision()
        self._fingerprints[name] = self._fingerprint(name)

    def borrow(self, item: str, file: Location) -> None:
        """Attaches a copy of a file from elsewhere, out of sight. `seal` copies it, if it can."""
        self.home.make_folder()
        (home := self.home / item).remove()
        try:
            file.share_as(home)
            self._borrowed.add(item)
        except OSError:  # It is on another disk, or on one without hard links.
            file.copy_to(home)
        self.hidden.add(item)
        self.items += [item] * (item not in self.items)

    def watch(self) -> None:
        """Call it before code that may change the tensors. The save then stores those anew."""
        for name in self._spans.keys() - self._fingerprints.keys():
            self._fingerprints[name] = self._fingerprint(name)

    def start(self) -> None:
        """Copies the files that have been added, and writes them in the background."""
        images, self._pending = self._pending, {}
        shared: dict[str, list[Span]] = {}
        if self.shards:
            divided = {name: self.shards.holes_in(image) for name, image in images.items()}
            holes = self._ranks.broadcast({k: v[1] for k, v in divided.items() if v[1]}, 0)
            for name in holes:
                images.pop(name, None)
                own = divided[name][0] if self._ranks.is_rank_zero else []
                shared[name] = own + self.shards.fillings(holes[name])
        if images or shared:
            self._join()
            self._write_soon(images if self._ranks.is_rank_zero else {}, shared)

    def wait(self) -> None:
        """Returns once this rank's part of the files is durable, or raises what prevented that."""
        self._join()
        if self._failure:
            raise self._failure

    def move_out_now(self, items: Iterable[str]) -> None:
        """Gives whole items their names before the save, for code that is about to look there."""
        self.start()
        self._ranks.together(self.wait)
        self._ranks.on_rank_zero(lambda: for_each(items, self._move_out, 1))
        self._ranks.on_rank_zero(self._show_elsewhere)

    def make_way_for(self, item: str) -> None:
        """Frees an item's name, for the host to write there itself. All ranks call it together."""
        self._pending.pop(item, None)
        self._ranks.on_rank_zero(lambda: self._owner and self._owner.take_back(item))

    def find(
        self, specs: Sequence[TensorSpec], sources: Sequence[torch.Tensor]
    ) -> dict[str, dict[str, Any]]:
        """Returns the manifest's entry, by id, for each of these tensors that the files hold."""
        spans = list(self._unchanged_spans())
        index, entries = ExtentIndex(spans), {}
        self._twins = twins_among(pair for pair in spans if pair[0] in self.items)
        for spec, source in zip(specs, sources, strict=True):
            tensor = self.shards.stand_in_of(source) if is_dtensor(source) else source
            is_whole = tensor is not None and spec.role != "each" and tensor.shape == spec.shape
            if tensor is not None and is_whole and (found := index.find(tensor)):
                entries[spec.id] = {"dtype": spec.dtype, "shape": spec.shape, "extents": found}
        return entries

    def let_go(self) -> None:
        """Drops the live tensors, once `find` has been called."""
        self._spans, self._fingerprints, self.shards = {}, {}, Shards()

    def seal(
        self, fields: dict[str, Any], tensors: Mapping[str, Any], replaced: Manifest | None
    ) -> None:
        """Makes every file durable, and adds them to a manifest's fields, on rank 0.

        `tensors` is from `find`, and `replaced` the manifest of an earlier save of this step.
        """
        fields["tensors"] |= tensors
        for name, data in self.derive(fields).items():
            self.home.make_folder()
            (self.home / name).write(data)
            self.items.append(name)
        self.items = [item for item in self.items if self._place(item).exists()]
        for item in self._borrowed.intersection(self.items):  # Its owner may edit it in place.
            (self.home / item).copy_to(self.home / item)
        files = [file for item in self.items for file in self._files_in(item)]
        self._show_elsewhere()
        self.kept = self.kept.intersection(replaced.items if replaced else ()) - {*self.items}
        for item in sorted(self.kept) if replaced else ():
            assert replaced
            if not replaced.places_of(item)[0].exists():
                files += attached.files_of(replaced, item).values()
                self.items.append(item)
        parts: dict[str, set[str]] = defaultdict(set)
        for tensor_id, entry in tensors.items():
            for extent in entry["extents"]:
                parts[extent[0]].add(names.part_of_tensor(tensor_id))
        labels = {}
        for number, file in enumerate(files):
            [part] = parts[file.name] if len(parts[file.name]) == 1 else [names.ATTACHED_PART]
            labels[file.name] = f"{part}.a{number}"
            fields["files"][labels[file.name]] = file.entry()
        for extent in itertools.chain.from_iterable(e["extents"] for e in tensors.values()):
            extent[0] = labels[extent[0]]
        if twins := [(labels[a], labels[b], n) for a, b, n in self._twins if {a, b} <= {*labels}]:
            fields["twins"] = twins
        if self.items or self.is_hosted:
            fields |= {"items": self.items, "hosted": self.is_hosted}

    def _place(self, name: str) -> Location:
        home, out = places_of(self._folder, self.save_id, name, is_hosted=self.is_hosted)
        return home if home.exists() or name in self.hidden else out

    def _move_out(self, item: str) -> None:
        assert self._owner
        home, out = places_of(self._folder, self.save_id, item, is_hosted=self.is_hosted)
        if home.exists():
            self._owner.take_back(item, is_replaced=True)
            attached.move_out(home, out)

    def _show_elsewhere(self) -> None:
        for item in self.elsewhere.keys() & self.items:
            (self.home / item).copy_to(self.elsewhere.pop(item))

    def _note_spans(self, name: str, spans: Iterable[Span]) -> None:
        for earlier in (self._spans, self._fingerprints, self._revisions, self._written):
            earlier.pop(name, None)
        self._spans[name] = [span for span in spans if not span.is_literal]
        self._counted[name] = [
            (offset, tensor.nbytes, str(tensor.dtype).removeprefix("torch."))
            for offset, tensor, _ in self._spans[name]
            if tensor.untyped_storage().data_ptr() in self._weights
        ]

    def _fingerprint(self, name: str) -> list[bytes]:
        return fingerprints([span.tensor for span in self.shards.holes_in(self._spans[name])[0]])

    def _unchanged_spans(self) -> Iterable[tuple[str, Span]]:
        for name, spans in self._spans.items():
            if not any(f"{name}/".startswith(f"{item}/") for item in self.items):
                continue
            if name in self._revisions and self._revisions[name] != _revision(self._place(name)):
                continue
            if name in self._fingerprints:  # Only other ranks could vouch for a stand-in.
                real = self.shards.holes_in(spans)[0]
                pairs = zip(real, self._fingerprints[name], self._fingerprint(name), strict=True)
                spans = [span for span, then, now in pairs if then == now]
            yield from ((name, span) for span in spans)

    def _join(self) -> None:
        if self._thread:
            self._thread.wait()

    def _write_soon(self, images: dict[str, Image], shared: dict[str, list[Span]]) -> None:
        """`shared` has this rank's spans of the files that all ranks fill."""
        equal = _equal_files(images)
        spans: list[Span] = []
        slots: list[Slot] = []
        unordered: list[Chunk] = []
        for name, own in ({name: images[name] for name in equal} | shared).items():
            sizes = [span.tensor.nbytes for span in own]
            numbers = range(len(slots), len(slots) + len(own))
            starts = itertools.accumulate(sizes, initial=0)
            slots += [Slot(0, (), None, *place) for place in zip(starts, sizes, strict=False)]
            spans += own
            layout = FileLayout(name, sum(sizes), b"", numbers, is_steady=False)
            unordered += chunks_of(layout, slots, self.home.chunk_size(layout.size))
        ring, tensors = self._ring, [span.tensor for span in spans]
        ring.streams.drain()
        accelerator.finish_transfers(tensors)
        streams, urgency = ring.streams.of(tensors), [AT_ONCE] * len(tensors)
        if ring.has_been_used and any(streams):
            for number, clone in clones_by_urgency(tensors, streams, urgency).items():
                tensors[number], urgency[number] = clone, AT_LEISURE
        ring.has_been_used = True
        schedule = CopySchedule(unordered, urgency, ring.buffer.reserve)
        snapshot = Snapshot(Sources(tensors, streams, {}), schedule, ring.buffer)
        work = partial(self._write, snapshot, equal, [span.offset for span in spans])
        self._thread = WaitableThread(work, "milepost-attachments")
        with snapshot.holding():
            if not self._thread.start():
                work()

    def _write(self, snapshot: Snapshot, equal: dict[str, list[str]], offsets: list[int]) -> None:
        """Runs on the thread. `offsets` has each slot's place in its file."""
        schedule, disk = snapshot.schedule, Disk()
        writers: dict[str, list[Any]] = defaultdict(list)
        descriptors: dict[str, int] = {}
        sums: dict[str, dict[int, tuple[str, int]]] = defaultdict(dict)

        def write(index: int) -> None:
            layout, start, size, segments = schedule.chunks[index]
            with snapshot.chunk(index) as data:
                if layout.label in descriptors:
                    for slot, done, count, at in segments:
                        where = offsets[slot] + done
                        write_all(disk, descriptors[layout.label], data[at : at + count], where)
                    return
                sums[layout.label][start] = self._digest(layout.label, start, data[:size])
                for writer in writers[layout.label]:
                    writer.write(start, data)

        try:
            with snapshot.filling(), ExitStack() as stack:
                layouts = {chunk.file.label: chunk.file for chunk in schedule.chunks}
                for name, layout in layouts.items():
                    for place in (self.home / one for one in equal.get(name, [name])):
                        place.parent.make_folder()
                        if name in equal:
                            place.remove()
                            writer = stack.enter_context(closing(place.open_writer(layout.size)))
                            writers[name].append(writer)
                        else:
                            descriptors[name] = disk.open(str(place.path), os.O_WRONLY | os.O_CREAT)
                            stack.callback(disk.close, descriptors[name])
                for_each(range(len(schedule.chunks)), write, self.home.parallelism)
                every = list(itertools.chain.from_iterable(writers.values()))
                for_each(every, lambda writer: writer.finish(), self.home.parallelism)
                for_each(descriptors.values(), disk.fsync, self.home.parallelism)
                snapshot.confirm()
            for first, same in equal.items():
                for name in same:
                    self._written[name] = self._entry(
                        name, writers[first][0].chunk_size, sums[first]
                    )
        except BaseException as error:
            self._failure = error
        self._ring.buffer.release_if_scarce()

    def _digest(self, name: str, start: int, data: memoryview) -> tuple[str, int]:
        """Returns a chunk's checksum, and how many of the weights in it aren't finite."""
        count = 0
        for offset, size, dtype in self._counted.get(name, ()):
            low, high = max(offset, start), min(offset + size, start + len(data))
            if low < high:
                count += count_non_finite(data[low - start : high - start], dtype)
        return checksum(data), count

    def _entry(self, name: str, chunk_size: int, sums: Mapping[int, tuple[str, int]]) -> File:
        with closing(self._place(name).open_reader()) as reader:
            ends = attached.checksum_of_ends(reader) if name in self.items else ""
        checksums = [sums[start][0] for start in sorted(sums)]
        non_finite = sum(count for _, count in sums.values())
        return File(name, reader.size, 0, ends, chunk_size, checksums, None, non_finite)

    def _files_in(self, item: str) -> list[File]:
        place = self._place(item)
        inner = [f"{item}/{name}" for name in place.files()] or [item]
        files = [self._written.get(name) or self._read_back(name) for name in inner]
        for folder in {name.rpartition("/")[0] for name in inner}:
            (self._place(folder) if folder else place.parent).sync()
        return files

    def _read_back(self, name: str) -> File:
        place, scratch = self._place(name), chunks.Scratch()
        place.sync_file()
        sums: dict[int, tuple[str, int]] = {}

        def read(start: int) -> None:
            with scratch.lent(size := min(step, reader.size)) as memory:
                data = memoryview(memory)
                count = reader.read_into(start, data[: aligned(size)])
                sums[start] = self._digest(name, start, data[:count])

        with closing(place.open_reader()) as reader:
            step = place.chunk_size(reader.size)
            for_each(range(0, reader.size, step), read, place.parallelism)
        return self._entry(name, step, sums)


def _revision(place: Location) -> str | None:
    with suppress(FileNotFoundError):
        return place.revision()
    return None


def _equal_files(images: Mapping[str, Image]) -> dict[str, list[str]]:
    """Groups the names of equal files under the first, as Lightning's best and last often are."""
    groups: dict[Any, list[str]] = defaultdict(list)
    for name, image in images.items():
        key = tuple(
            tensor.numpy().tobytes() if is_literal else (tensor.data_ptr(), tensor.nbytes)
            for _, tensor, is_literal in (image if len(images) > 1 else ())
        )
        groups[key].append(name)
    return {same[0]: same for same in groups.values()}
