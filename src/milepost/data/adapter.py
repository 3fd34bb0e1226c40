"""The adapter that lets any loader resume in mid-epoch: a torch DataLoader, or another iterable.

`ResumableLoader` goes back to a batch within one *pass*, which is one iteration of the loader, by
the cheapest of three methods:

- It *loads* the loader's own state, where there is one.
- It *skips* indices, for a DataLoader over a dataset with indices. Each batch is loaded under a
  seed of its own, so leaving some out doesn't change the others.
- It *replays* anything else: it reads the pass again under the same seeds, and drops what is done.

The plug-ins iterate over it in place of the user's loader, and `adoption` has one's own loop do so.
`mp.Trainer` reads it through `endless`, which strings passes together.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from contextlib import nullcontext, suppress
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from milepost.data import generators, rng, set_epoch
from milepost.data.batches import fingerprint, is_for_training
from milepost.data.fetching import Fetcher, Request, unchanged
from milepost.data.jumps import Jumps
from milepost.data.loader import Loader
from milepost.data.streams.datasets_library import (
    is_unseeded,
    resume_one_pass_only,
    shuffle_generators,
)
from milepost.data.workers import WorkerInit, shield_workers
from milepost.log import Logger
from milepost.runtime import distributed
from milepost.runtime.allowances import DATA, refuse_inexact
from milepost.tensors.sketches import are_alike, sketch

logger = Logger(__name__)

_END: Any = object()
_INDEX_BATCHES = 1024
"""A sampler is read this far ahead, under one seed, which makes skipping cheap."""
_GENERATORS = generators.KINDS
_WORKER_SETTINGS = (
    *("num_workers", "prefetch_factor", "pin_memory"),
    *("timeout", "multiprocessing_context"),
)


class Method(Enum):
    """How a `ResumableLoader` goes back to a batch."""

    LOAD = auto()
    """It loads the loader's `state_dict`."""
    LOAD_DATASET = auto()
    """It loads the `state_dict` of the stream in a DataLoader that has no workers."""
    SKIP = auto()
    REPLAY = auto()


class ResumableLoader:
    """Wraps a DataLoader, or any iterable of batches, so that a pass over it can be resumed.

    Iterate over it in place of the loader, whose other attributes it passes on. Save `position()`
    and the number of this pass's batches that were used, and give both to `resume_at`. The caller
    does the counting, since only it knows how far it has read ahead.

    `methods` are those that it may choose from, besides replaying. A `Loader` is always loaded.
    A caller that resumes by steps gives its `accumulation`, the number of batches in a step. If it
    `reads_ahead`, a dataset's count of its reads is past the saved step, so no sample may use that.

    It has no `state_dict` of its own, since Accelerate would take it for one of torchdata's.
    """

    def __init__(
        self,
        loader: Any,
        methods: Collection[Method] = (Method.LOAD, Method.SKIP),
        accumulation: int = 1,
        *,
        reads_ahead: bool = False,
    ) -> None:
        self.loader, self._accumulation, self._reads_ahead = loader, accumulation, reads_ahead
        if isinstance(loader, Loader):
            loader.must_resume = True
        self.method = _choose_method(loader, methods)
        self._stateful = loader.dataset if self.method is Method.LOAD_DATASET else loader
        self._own = _OwnRandomness(loader, with_dataset=self.method is not Method.SKIP)
        fetched = (loader.dataset, loader.collate_fn) if self.method is Method.SKIP else ()
        self.own_generators = generators.OwnGenerators(*fetched)
        self._requests = _Requests()
        self._persistent_twin: DataLoader[Any] | None = None
        self._start: dict[str, Any] | None = None
        """The generators as they were when this pass was opened, and its first batch's sketch."""
        self._done = 0
        """How many batches the next pass leaves out."""
        self._is_checked = False
        self.jumps: Jumps | None = None
        """A host that reads ahead sets it, for a stream with a state."""
        self._first_indices = ""
        """A fingerprint of those of the last pass's first batch, where batches are skipped."""

    def __getattr__(self, name: str) -> Any:
        if name == "loader":  # A copy is asked for attributes before it has any.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def loads_state(self) -> bool:
        """Whether it resumes by the loader's or the dataset's own `state_dict`."""
        return self.method in (Method.LOAD, Method.LOAD_DATASET)

    @property
    def awaits_its_resume(self) -> bool:
        """Whether `resume_at` has named a batch in mid-pass, and that pass hasn't been opened."""
        return bool(self._done)

    def position(self) -> dict[str, Any]:
        """Returns what a checkpoint needs to open the current pass again, or the next one.

        With `loads_state`, that is the loader's own state, under the key "position".
        """
        if self.loads_state:
            return {"position": self._stateful.state_dict()}
        position = {"start": self._start and dict(self._start), "own": self._own.state()}
        return position | self.own_generators.state()

    def resume_at(self, position: dict[str, Any] | None, batches_done: int) -> None:
        """Has the next iteration continue the saved pass, after that many batches.

        At 0 it begins a new pass. `position` is None for a run that Milepost didn't begin, whose
        order nobody has saved. The pass is then opened afresh, and shortened by as many batches.
        """
        self._done = batches_done
        if position is None or ("position" in position) != self.loads_state:
            self._start = None
            if self.loads_state:
                deque(itertools.islice(self.loader, batches_done), maxlen=0)
        elif self.loads_state:
            if not isinstance(self.loader, Loader):
                resume_one_pass_only(self.loader)
            self._stateful.load_state_dict(position["position"])
        else:
            self._start = position["start"]
            self._own.restore(position["own"])
            self.own_generators.restore(position)

    def resume_after(self, position: dict[str, Any], *, was_complete: bool) -> None:
        """Has the next iteration begin a new pass, since the caller had left the saved one.

        `was_complete` says that all of its batches had been read, but not yet its end.
        """
        self.resume_at(position, 0)
        if self.loads_state and not isinstance(self.loader, Loader):
            # The loader would continue the pass that its state is in, so that pass is left again.
            batches = iter(self.loader)
            if was_complete:
                next(batches, None)

    def division(self) -> list[Any] | None:
        """Describes the order that all ranks take their batches from, and a step's share of it.

        If that stays the same, so do the samples that a number of steps use up, on any number of
        ranks. The result is None for data that may be divided in any other way.
        """
        holders = holders_of(self.loader)
        samplers = [one for one in holders if not hasattr(one, "collate_fn")]
        homes = {type(sampler).__module__.partition(".")[0] for sampler in samplers}
        dataset = getattr(self.loader, "dataset", None)
        if not samplers or homes - {"torch", "torchdata", "accelerate"}:
            return None
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            return None
        order = next((one for one in samplers if not hasattr(one, "batch_size")), None)
        size = max(getattr(one, "batch_size", None) or 1 for one in samplers) * self._accumulation
        for one in samplers:
            if isinstance(one, DistributedSampler):
                size *= one.num_replicas
            elif not getattr(one, "split_batches", True):  # It is Accelerate's shard of batches.
                size *= one.num_processes
        settings = [getattr(order, name, None) for name in ("shuffle", "seed")]
        return [type(order).__name__, *settings, len(dataset), size]

    def check_ranks(self, saved: dict[str, Any], done: int) -> bool:
        """Says whether the number of ranks has changed since `saved` noted it and the `division`.

        Raises MismatchError if samples would then be lost or repeated after `done` batches of the
        pass, unless that is allowed.
        """
        now = distributed.share()[1]
        if (before := saved.get("ranks", now)) == now:
            return False
        is_alike = saved.get("division") is not None and saved["division"] == self.division()
        if done and done != length_of(self.loader) and not is_alike:
            refuse_inexact(
                f"The data's position was saved in mid-epoch on {before} ranks, so on {now} it "
                "would lose or repeat samples. Resume on as many ranks as before. Other numbers "
                "need an mp.Loader, or a DistributedSampler and the same total batch size.",
                DATA,
            )
        return True

    def check_shuffles(self) -> None:
        """Raises MismatchError for a stream that shuffles without a seed, unless that's allowed."""
        if any(map(is_unseeded, shuffle_generators(self.loader))):
            refuse_inexact(
                "The training data is shuffled without a seed, and its state leaves out its buffer,"
                " so a resume would lose samples. Give shuffle() a seed.",
                DATA,
            )

    def __iter__(self) -> Iterator[Any]:
        """Opens a pass, which draws from the global generators just what a DataLoader would.

        It thus has the loader's usual order. A pass that is resumed draws nothing.
        """
        return self._open_stateful() if self.loads_state else self._checked_pass()

    def seeded_pass(self, seed: int, epoch: int, done: int) -> Iterator[Any]:
        """Opens a pass whose randomness depends on `seed` and `epoch`, and on no global generator.

        Its first batch is the one after `done`. With `loads_state`, call `resume_at` first. Unlike
        an iteration, this doesn't check that the data is as it was.
        """
        with rng.isolated(seed, epoch):
            if self.method is Method.SKIP:
                self._draw_seed()
                # A user's sampler may follow the training, so it isn't read far ahead.
                read = _read_ahead if has_stock_samplers(self.loader) else _read_singly
                order = enumerate(read(_index_sampler(self.loader), f"{seed} {epoch}"))
                requests = (Request(x, f"{seed} {epoch} {n}") for n, x in order if n >= done)
                return self._fetch(requests, rng.derive(seed, epoch))
            set_epoch.restart_workers(self.loader)
            batches = iterate(self.loader)
        first = done if self.loads_state else 0
        seeded = _Seeded(batches, lambda n: rng.seed_host(rng.derive(seed, epoch, n)), first)
        return itertools.islice(seeded, done, None) if done > first else seeded

    def _open_stateful(self) -> Iterator[Any]:
        done, self._done = self._done, 0
        loader = self.loader
        state = loader.state_dict() if isinstance(loader, Loader) and not done else {}
        if state.pop("in_last_batch", False):
            loader.load_state_dict(state)  # The caller has left that pass for good.
        with rng.preserved() if done else nullcontext():
            return iterate(loader)

    def _checked_pass(self) -> Iterator[Any]:
        """Skips or replays. A resume also loads the first batch, to see that it is as it was."""
        done, self._done = self._done, 0
        saved = self._start if done else None
        if saved and self.check_ranks(saved, done):
            saved = saved | {"first": None}
        after_replay = generators.rewind(
            self._own.nested, lambda: self._own.restore(saved["own"]) if saved else None
        )
        start = saved or {"global": rng.host_state(), "own": self._own.state(), "first": None}
        start |= {"ranks": distributed.share()[1], "division": self.division()}
        with rng.preserved() if done else nullcontext():
            rng.set_host_state(start["global"])
            batches = (
                self._skip(done) if self.method is Method.SKIP else self._replay(done, after_replay)
            )
        self._start = start
        if (first := next(batches, _END)) is _END:
            return
        if not self._is_checked:
            self._is_checked = True
            first = self._checked_first(first)
        before, start["first"] = start["first"], sketch(first)
        is_same = before is None or are_alike(before, start["first"])
        # A dataset's attributes may have changed its samples since, and are restored here.
        if start.get("indices") == self._first_indices != "" and not self.loader.num_workers:
            is_same = True
        start["indices"] = self._first_indices
        if not is_same:
            refuse_inexact(
                "This epoch's first batch isn't what it was before the resume. The data, its "
                "sampler or its batch size has changed, or no seed controls its randomness.",
                DATA,
            )
        if not done:
            yield first
        del first
        yield from batches

    def _checked_first(self, first: Any) -> Any:
        """Returns the first batch ever, or refuses data that is known not to resume."""
        if is_for_training():
            self.check_shuffles()
        if self.method is not Method.SKIP:
            return first
        earlier, batch = first
        if is_for_training() and not are_alike(earlier, sketch(batch)):
            refuse_inexact(
                "Loading a batch twice from one seed gave two results, so a resume couldn't be "
                "exact. Have the dataset and the collate function draw from the global generators "
                "of torch, NumPy or random, and not from new ones without a seed.",
                DATA,
            )
        return batch

    def _skip(self, done: int) -> Iterator[Any]:
        """Gives the pass's first batch and those after `done`. The first ever is loaded twice."""
        seed, rank, twice = self._draw_seed(), distributed.share()[0], not self._is_checked

        def first(indices: Any) -> Request:
            self._first_indices = fingerprint(indices)
            return Request(indices, f"{seed} {rank} 0", twice=twice, is_look=done > 0)

        # The order's seed has no rank in it, for ranks that draw one order and then divide it.
        order = _read_ahead(_index_sampler(self.loader), str(seed))
        requests = (
            Request(indices, f"{seed} {rank} {number}") if number else first(indices)
            for number, indices in enumerate(order)
            if number >= done or not number
        )
        return self._fetch(requests, seed)

    def _replay(self, done: int, after_replay: Callable[[], None]) -> Iterator[Any]:
        """Gives the pass's first batch and those after `done`, and reads those in between."""
        seed, loader = self._draw_seed(), self.loader
        if done and not (self.jumps and "state" in (self.jumps.target or ())):
            logger.notice(
                "The training data has no indices to skip, so %d batches are read again.", done
            )
        if _iterates_as_torch_does(loader):  # Each pass gets new workers, whose seeds are known.
            loader = self._twin(
                loader.dataset,
                batch_size=loader.batch_size,
                drop_last=loader.drop_last,
                collate_fn=loader.collate_fn,
                generator=torch.Generator().manual_seed(seed),
            )
        text = f"{seed} {distributed.share()[0]}"

        def seed_for(number: int) -> None:
            if number == done:
                after_replay()
            rng.seed_host_from_text(f"{text} {number}")

        def open_at(first: int) -> Iterator[Any]:
            with rng.preserved():
                rng.seed_host_from_text(text)
                return _Seeded(iterate(loader), seed_for, first)

        is_own = self.jumps and _iterates_as_torch_does(self.loader)
        seeded = self.jumps.batches(open_at) if self.jumps and is_own else open_at(0)
        return (batch for number, batch in enumerate(seeded) if number >= done or not number)

    def _draw_seed(self) -> int:
        """Draws the one number that opening a DataLoader draws."""
        generator = getattr(self.loader, "generator", None)
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))

    def _fetch(self, requests: Iterator[Request], seed: int) -> Iterator[Any]:
        """Loads the requested batches, in workers like the loader's own."""
        loader, twin = self.loader, self._persistent_twin
        if twin is None:
            is_batched = loader.batch_sampler is not None
            fetcher = Fetcher(
                loader.dataset,
                loader.collate_fn,
                is_batched=is_batched,
                own=self.own_generators,
                restores_counts=not self._reads_ahead,
            )
            if not (loader.num_workers or loader.pin_memory):  # A DataLoader would only add time.
                return map(fetcher.__getitem__, requests)
            twin = self._twin(
                fetcher,
                batch_size=None,
                sampler=self._requests,
                collate_fn=unchanged,
                # Persistent workers would keep the epoch that the dataset had at their start.
                persistent_workers=loader.persistent_workers and not fetcher.listeners,
            )
            self._persistent_twin = twin if twin.persistent_workers else None
        self._requests.current, twin.generator = requests, torch.Generator().manual_seed(seed)
        return iter(twin)

    def _twin(self, dataset: Any, **settings: Any) -> DataLoader[Any]:
        """Copies the worker settings, but for `in_order=False`, under which timing would decide."""
        return DataLoader(
            dataset,
            **{name: getattr(self.loader, name) for name in _WORKER_SETTINGS},
            worker_init_fn=WorkerInit(self.loader.worker_init_fn),
            **settings,
        )


def iterate(loader: Any) -> Iterator[Any]:
    """Opens a user's loader with its workers shielded. One with only `__next__` is returned."""
    shield_workers(loader)
    batches: Iterator[Any] = iter(loader) if isinstance(loader, Iterable) else loader
    return batches


def length_of(source: Any) -> int | None:
    """Returns the length of a loader or a sampler, or None if it has none."""
    with suppress(TypeError):  # A DataLoader has the method even over a stream that hasn't.
        return len(source) if isinstance(source, Sized) else None
    return None


def has_stock_samplers(loader: Any) -> bool:
    """Says whether it is a DataLoader whose order follows from generators and the epoch alone."""
    if not _has_indices(loader):
        return False
    return all(type(holder).__module__.startswith("torch.") for holder in holders_of(loader)[1:])


def torch_generators(loader: Any) -> list[torch.Generator]:
    """Lists the generators that a DataLoader and its samplers hold. Other iterables have none."""
    holders = holders_of(loader) if isinstance(loader, DataLoader) else []
    found = [getattr(holder, "generator", None) for holder in holders]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _choose_method(loader: Any, allowed: Collection[Method]) -> Method:
    if isinstance(loader, Loader) or (Method.LOAD in allowed and _has_state(loader)):
        return Method.LOAD
    # Workers iterate over copies of the dataset, so its state in this process would never move.
    dataset = loader.dataset if isinstance(loader, DataLoader) and not loader.num_workers else None
    is_stateful_stream = isinstance(dataset, IterableDataset) and _has_state(dataset)
    if Method.LOAD_DATASET in allowed and is_stateful_stream:
        return Method.LOAD_DATASET
    return Method.SKIP if Method.SKIP in allowed and _has_indices(loader) else Method.REPLAY


def _has_state(source: Any) -> bool:
    # Accelerate's loaders have the methods even where the loader in them has no state.
    source = getattr(source, "base_dataloader", source)
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def _iterates_as_torch_does(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def _has_indices(loader: Any) -> bool:
    return _iterates_as_torch_does(loader) and not isinstance(loader.dataset, IterableDataset)


def _index_sampler(loader: Any) -> Iterator[Any]:
    order: Iterable[Any] = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return iter(order)


def _read_ahead(order: Iterator[Any], seed: str) -> Iterator[Any]:
    """Reads a sampler in chunks: the first at once, and each later one under a seed of its own."""

    def chunks(chunk: list[Any]) -> Iterator[Any]:
        for first in itertools.count(0, _INDEX_BATCHES):
            with rng.preserved():
                rng.seed_host_from_text(f"{seed} order {first}")
                following = list(itertools.islice(order, _INDEX_BATCHES))
            yield from chunk
            if not (chunk := following):
                return

    return chunks(list(itertools.islice(order, _INDEX_BATCHES)))


def _read_singly(order: Iterator[Any], seed: str) -> Iterator[Any]:
    """Reads a sampler only when a batch is needed, each time under a seed of its own."""
    return _Seeded(order, lambda number: rng.seed_host(rng.derive(seed, number)))


class _Seeded:
    """Takes each item of an iterator under its own seed, which `seed_for` sets from its number."""

    def __init__(
        self, items: Iterator[Any], seed_for: Callable[[int], None], first: int = 0
    ) -> None:
        self._items, self._seed_for, self._numbers = items, seed_for, itertools.count(first)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        with rng.preserved():
            self._seed_for(next(self._numbers))
            return next(self._items)


class _Requests:
    """A sampler that gives the current pass's requests. Persistent workers need one for all."""

    current: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.current


def holders_of(loader: Any, *, with_dataset: bool = False) -> list[Any]:
    """Lists a loader, and the samplers and loaders in it. Checkpoints depend on the order."""
    names = ["batch_sampler", "sampler", "base_dataloader", "loader", *["dataset"] * with_dataset]
    holders = [loader]
    for holder in holders:
        for held in map(getattr(holder, "__dict__", {}).get, names):
            if held is not None and not any(held is known for known in holders):
                holders.append(held)
    return holders


class _OwnRandomness:
    """Saves and restores the generators in a loader and its samplers, and their epoch counters."""

    def __init__(self, loader: Any, *, with_dataset: bool) -> None:
        self._holders = holders_of(loader, with_dataset=with_dataset)
        is_searched = with_dataset and isinstance(loader, DataLoader)
        self.nested = generators.find(loader.dataset, loader.collate_fn) if is_searched else []
        self._holders.append(SimpleNamespace(**{str(n): x for n, x in enumerate(self.nested)}))
        # Whatever has set_epoch is told its epoch by the trainer. A generator that is made later
        # wouldn't be there at a resume.
        self._as_built = {
            (number, name): value
            for number, holder in enumerate(self._holders)
            for name, value in getattr(holder, "__dict__", {}).items()
            if isinstance(value, _GENERATORS)
            or (type(value) is int and not hasattr(holder, "set_epoch"))
        }

    def state(self) -> dict[tuple[int, str], Any]:
        state: dict[tuple[int, str], Any] = {}
        for key, value in self._values():
            if isinstance(value, _GENERATORS):
                state[key] = generators.state_of(value)
            elif value != self._as_built[key]:
                state[key] = value
        return state

    def restore(self, state: dict[tuple[int, str], Any]) -> None:
        for key, value in self._values():
            if not isinstance(value, _GENERATORS):
                if value != (count := state.get(key, self._as_built[key])):
                    setattr(self._holders[key[0]], key[1], count)
            elif key in state:
                generators.set_state(value, state[key])

    def _values(self) -> list[tuple[tuple[int, str], Any]]:
        return [(key, getattr(self._holders[key[0]], key[1], None)) for key in self._as_built]
