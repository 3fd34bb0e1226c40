"""Loads a DataLoader's batches so that each one's randomness depends on a given seed alone."""

from __future__ import annotations

import itertools
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from milepost.data.loader import Loader
from milepost.errors import STOP_SIGNALS
from milepost.log import Logger
from milepost.tensors.sketches import are_alike, sketch

logger = Logger(__name__)

Generators = tuple[Any, Any, torch.Tensor]


def generators_now() -> Generators:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


@contextmanager
def generators_at(start: Generators | str) -> Iterator[None]:
    """Lends the global generators to a block, at an earlier state or seeded by a text."""
    before = generators_now()
    try:
        if isinstance(start, str):
            random.seed(start)
            np.random.seed(random.getrandbits(32))
            torch.default_generator.manual_seed(random.getrandbits(63))
        else:
            _set_generators(start)
        yield
    finally:
        _set_generators(before)


def _set_generators(state: Generators) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


class Request(NamedTuple):
    indices: Any
    seed: str
    twice: bool = False
    """Asks for the batch and the sketch of a second loading of it."""


class Fetcher:
    """Stands in for a DataLoader's dataset and its collate function, in a worker too."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], *, is_batched: bool) -> None:
        self.dataset, self._collate, self._is_batched = dataset, collate, is_batched

    def __getitem__(self, request: Request) -> tuple[Any, float | None]:
        again = sketch(self._fetch(request)) if request.twice else None
        return self._fetch(request), again

    def _fetch(self, request: Request) -> Any:
        dataset, indices = self.dataset, request.indices
        with generators_at(request.seed):
            if not self._is_batched:
                return self._collate(dataset[indices])
            many = getattr(dataset, "__getitems__", None)
            return self._collate(many(indices) if many else [dataset[index] for index in indices])


def unchanged(batch: Any) -> Any:
    return batch


class WorkerStart:
    """A `worker_init_fn` that calls the user's own, and has the worker sit out stop signals.

    A scheduler signals every process of a job, and a dead worker would end it before the save.
    """

    def __init__(self, users_own: Callable[[int], object] | None) -> None:
        self._users_own = users_own

    def __call__(self, worker_id: int) -> None:
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            threading.Thread(target=_end_when_told_by, args=[os.getppid()], daemon=True).start()
        worker = get_worker_info()
        if worker and isinstance(worker.dataset, Fetcher):  # Users look for their dataset there.
            object.__setattr__(worker, "dataset", worker.dataset.dataset)
        if self._users_own:
            self._users_own(worker_id)


def shield_workers(loader: Any) -> None:
    """For a loader that needn't resume, such as an evaluation's."""
    if isinstance(loader, DataLoader) and not isinstance(loader.worker_init_fn, WorkerStart):
        loader.worker_init_fn = WorkerStart(loader.worker_init_fn)


def _end_when_told_by(parent: int) -> None:
    """Also ends once the parent has, which torch's own check misses in a worker that is blocked."""
    while os.getppid() == parent:
        received = signal.sigtimedwait(STOP_SIGNALS, 0.5)
        if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent):
            break
    os._exit(0)


_END = object()
_INDEX_BATCHES = 1024
"""A sampler is read this far ahead, under one seed, which makes skipping cheap."""
_SKETCHED_SAMPLES = 16
_GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
_WORKER_SETTINGS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context")


class ExactLoader:
    """Wraps a DataLoader, or any iterable of batches. The host counts the batches that it has used.

    Only a plain DataLoader over a dataset with indices skips batches. Others read them again.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
        self._is_plain = is_plain
        self._is_indexed = is_plain and not isinstance(loader.dataset, IterableDataset)
        self._own = _OwnRandomness(loader, with_dataset=not self._is_indexed)
        self._requests = _Reiterable()
        self._twin: DataLoader[Any] | None = None
        self._start: dict[str, Any] | None = None
        self._done = 0
        self._is_checked = False

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def opening(self) -> dict[str, Any]:
        """What a checkpoint needs to open the current epoch again, or the next one."""
        if isinstance(self.loader, Loader):
            return {"position": self.loader.state_dict()}
        return {"start": self._start and dict(self._start), "own": self._own.state()}

    def resume_at(self, opening: dict[str, Any] | None, batches_done: int) -> None:
        """The next iteration skips that many batches of the saved epoch. At 0 it is a new epoch.

        `opening` is None for a run that Milepost didn't begin.
        """
        if opening and "position" in opening:  # A Loader knows its own place.
            self.loader.load_state_dict(opening["position"] | {"in_last_batch": False})
            self._done = batches_done * opening["position"].get("in_last_batch", False)
            return
        self._start, self._done = opening["start"] if opening else None, batches_done
        if opening:
            self._own.restore(opening["own"])

    def sketch_data(self) -> list[float] | None:
        """Tells this dataset from others, by a few samples. None where they can't be read alike."""
        if not self._is_indexed:
            return None
        loader = self.loader
        # A dataset may take other keys than numbers. If it is broken, the first step says so.
        with suppress(Exception):
            places = np.linspace(0, len(loader.dataset) - 1, _SKETCHED_SAMPLES, dtype=int).tolist()
            reader: DataLoader[Any] = DataLoader(
                Fetcher(loader.dataset, sketch, is_batched=False),  # type: ignore[arg-type]
                batch_size=None,
                sampler=[Request(place, "sketch", twice=True) for place in places],
                collate_fn=unchanged,
                # A file that was opened here would be shared by the workers that are forked later.
                num_workers=min(1, loader.num_workers),
                multiprocessing_context=loader.multiprocessing_context,
                worker_init_fn=WorkerStart(loader.worker_init_fn),
                generator=torch.Generator(),
            )
            sketches = []
            for first, again in reader:
                if not are_alike(sketch(first), again):
                    return None  # At once, since reading may use such a dataset up.
                sketches.append(float(first))
            return sketches
        return None

    def __iter__(self) -> Iterator[Any]:
        done, self._done = self._done, 0
        if isinstance(self.loader, Loader):
            yield from () if done else self.loader  # It has loaded the next epoch's start.
            return
        saved = self._start if done else None
        if saved:
            self._own.restore(saved["own"])
        start = saved or {"global": generators_now(), "own": self._own.state(), "first": None}
        with generators_at(start["global"]) if done else nullcontext():
            batches = self._open_indexed(done) if self._is_indexed else self._open_stream(done)
        self._start = start
        # A resume loads the epoch's first batch too, to see that the data is as it was.
        if (first := next(batches, _END)) is _END:
            return
        before, start["first"] = start["first"], sketch(first)
        if before is not None and not are_alike(before, start["first"]):
            logger.inexact(
                "This epoch's first batch isn't what it was before the resume, so the resume isn't "
                "exact. The data, its sampler, its batch size or the number of ranks has changed."
            )
        if not done:
            yield first
        del first
        yield from batches

    def _draw_seed(self) -> str:
        """Takes the one number that opening a DataLoader takes."""
        generator = getattr(self.loader, "generator", None)
        drawn = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
        return str(int(drawn))

    def _open_indexed(self, done: int) -> Iterator[Any]:
        """The epoch's first batch, and then those after `done`."""
        seed, loader = self._draw_seed(), self.loader
        order = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        ahead = list(itertools.islice(order, _INDEX_BATCHES))
        twice, self._is_checked = not self._is_checked, True

        def requests(chunk: list[Any]) -> Iterator[Request]:
            for first in itertools.count(0, _INDEX_BATCHES):
                # Ranks that draw one order and then divide it need the same seed here.
                with generators_at(f"{seed} order {first}"):
                    following = list(itertools.islice(order, _INDEX_BATCHES))
                for place, indices in enumerate(chunk, first):
                    if place >= done or not place:
                        yield Request(indices, f"{seed} {_rank()} {place}", twice and not place)
                if not (chunk := following):
                    return

        self._requests.items = requests(ahead)
        return self._fetched(seed)

    def _fetched(self, seed: str) -> Iterator[Any]:
        loader = self.loader
        self._twin = (
            self._twin
            if self._twin is not None
            else self._like_loader(
                Fetcher(
                    loader.dataset, loader.collate_fn, is_batched=loader.batch_sampler is not None
                ),
                batch_size=None,
                sampler=self._requests,
                collate_fn=unchanged,
                # Workers that stay would keep the epoch that the dataset had at their start.
                persistent_workers=loader.persistent_workers
                and not hasattr(loader.dataset, "set_epoch"),
            )
        )
        self._twin.generator = _generator(seed)
        for batch, again in self._twin:
            if again is not None and not are_alike(again, sketch(batch)):
                logger.inexact(
                    "Loading a batch twice from one seed gave two results, so a resume won't be "
                    "exact. Have the dataset and the collate function draw from the global "
                    "generators of torch, NumPy or random, and not from their own."
                )
            yield batch

    def _open_stream(self, done: int) -> Iterator[Any]:
        seed, loader = self._draw_seed(), self.loader
        if done:
            logger.notice(
                "The training data has no indices to skip, so %d batches are read again.", done
            )
        if self._is_plain:  # With new workers in each epoch, whose seeds are then known.
            loader = self._like_loader(
                loader.dataset,
                batch_size=loader.batch_size,
                drop_last=loader.drop_last,
                collate_fn=loader.collate_fn,
                generator=_generator(seed),
            )
        shield_workers(loader)
        return _replayed(loader, f"{seed} {_rank()}", done)

    def _like_loader(self, dataset: Any, **settings: Any) -> DataLoader[Any]:
        """Without `in_order=False`, under which timing would decide the order."""
        return DataLoader(
            dataset,
            **{name: getattr(self.loader, name) for name in _WORKER_SETTINGS},
            prefetch_factor=self.loader.prefetch_factor,
            worker_init_fn=WorkerStart(self.loader.worker_init_fn),
            **settings,
        )


def _replayed(loader: Any, seed: str, done: int) -> Iterator[Any]:
    with generators_at(seed):
        batches = iter(loader)
    for place in itertools.count():
        with generators_at(f"{seed} {place}"):
            batch = next(batches, _END)
        if batch is _END:
            return
        if place >= done or not place:
            yield batch


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _generator(seed: str) -> torch.Generator:
    return torch.Generator().manual_seed(int(seed))


class _Reiterable:
    """One sampler for all epochs, as workers that stay need."""

    items: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.items


class _OwnRandomness:
    """The generators that a loader and its samplers hold, and the epochs that they count."""

    def __init__(self, loader: Any, *, with_dataset: bool) -> None:
        inner = [
            "batch_sampler",
            "sampler",
            "base_dataloader",
            "loader",
            *["dataset"] * with_dataset,
        ]
        self._holders = [loader]
        for holder in self._holders:
            for held in map(getattr(holder, "__dict__", {}).get, inner):
                if held is not None and not any(held is known for known in self._holders):
                    self._holders.append(held)
        # The host tells the epoch to whatever has set_epoch. A generator that is made later
        # wouldn't be there at a resume.
        self._as_built = {
            (place, name): value
            for place, holder in enumerate(self._holders)
            for name, value in getattr(holder, "__dict__", {}).items()
            if isinstance(value, _GENERATORS)
            or (type(value) is int and not hasattr(holder, "set_epoch"))
        }

    def state(self) -> dict[tuple[int, str], Any]:
        state: dict[tuple[int, str], Any] = {}
        for key, value in self._values():
            if isinstance(value, torch.Generator | np.random.RandomState):
                state[key] = value.get_state()
            elif isinstance(value, np.random.Generator):
                state[key] = value.bit_generator.state
            elif isinstance(value, random.Random):
                state[key] = value.getstate()
            elif value != self._as_built[key]:
                state[key] = value
        return state

    def restore(self, state: dict[tuple[int, str], Any]) -> None:
        for key, value in self._values():
            if not isinstance(value, _GENERATORS):
                if value != (count := state.get(key, self._as_built[key])):
                    setattr(self._holders[key[0]], key[1], count)
            elif key not in state:
                continue
            elif isinstance(value, np.random.Generator):
                value.bit_generator.state = state[key]
            elif isinstance(value, random.Random):
                value.setstate(state[key])
            else:
                value.set_state(state[key])

    def _values(self) -> list[tuple[tuple[int, str], Any]]:
        return [(key, getattr(self._holders[key[0]], key[1], None)) for key in self._as_built]
