"""`mp.Loader`, the data loader whose whole state is its position.

This module keeps the position and counts the epochs. The batches come from `indexing`, for a
dataset with indices, or from `streams`.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Never, Self

from torch.utils.data import DistributedSampler, default_collate

from milepost.data import rng
from milepost.data.counting import Counts
from milepost.data.default_seed import DefaultSeed
from milepost.data.drawing import Draws, Place
from milepost.data.fetching import Fetcher
from milepost.data.generators import OwnGenerators
from milepost.data.indexing import BatchPosition, IndexedBatches
from milepost.data.streams import Share, StreamBatches, StreamPosition, is_stream, position_on_rank
from milepost.errors import MismatchError, UsageError, require, require_count
from milepost.runtime import distributed
from milepost.runtime.allowances import DATA, allows

SavedBy = Callable[[int, int], dict[str, Any]]
"""Given a share of the batch and the number of shares, returns the state that its ranks saved."""

_RESUMED = "resumed"
"""Stands for a `for` loop that was in its last batch when the position was saved."""
_NO_BATCH = object()
"""Ends an epoch whose rest, on the ranks that have taken it over, fills no batch."""
_USUAL_BUFFER = 1000
_INSTEAD_OF = {
    "num_workers": "Call it workers.",
    "collate_fn": "Call it collate.",
    "generator": "Give it a seed, which is a number.",
    "worker_init_fn": "Leave it out. Each sample's randomness is seeded, in any worker.",
    "pin_memory": "Leave it out. The Trainer pins the batches that it moves to a GPU.",
    "persistent_workers": "Leave it out.",
    "prefetch_factor": "Leave it out.",
    "timeout": "Leave it out. An experiment's stall_timeout covers its data too.",
    "in_order": "Leave it out. Its batches are always in order.",
    "pin_memory_device": "Leave it out.",
    "multiprocessing_context": "Use torch.multiprocessing.set_start_method.",
}


class Loader:
    """Loads batches of a dataset or a stream, in an order that a resume finds again.

    Use it in place of torch's DataLoader, and put it into the state that you save. `next(loader)`
    runs on across epochs, and `for batch in loader` gives the rest of one epoch. It divides each
    batch between the ranks, so it needs no DistributedSampler. All ranks must draw from a stream
    together.

    Args:
        dataset: An object with a length and indices, or a stream that can be iterated again.
        batch_size: The samples in a batch, summed over all ranks.
        shuffle: Whether to shuffle. The order depends on the seed and the epoch alone.
        seed: The seed of the order and of the samples. The default is the experiment's. Outside
            one, it is what rank 0 has given `torch.manual_seed`, or else 0.
        workers: The number of worker processes. With 0, this process loads the data.
        collate: Makes a batch of a list of samples. The default is torch's.
        drop_last: Whether to leave out an epoch's last batch if it is short.
        sampler: Gives a whole epoch's indices, for all ranks, each time that it is iterated.
        seed_samples: Whether to seed the global generators for each sample, from the seed, the
            epoch and its index. False saves that time for data without randomness.
        batch_sampler: Gives whole batches of indices, for all ranks. It takes the place of
            `batch_size`, `shuffle`, `sampler` and `drop_last`.
        buffer: How many samples each rank's shuffle buffer holds, for a stream with `shuffle`. The
            default is 1000.
        divided: Whether you have given each rank its own share of a stream. By default the Loader
            finds out, by comparing the ranks' first samples.

    Raises:
        UsageError: The arguments contradict each other, the dataset is empty or can't be read
            again, or a keyword is one of DataLoader's. The message then says what to use instead.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        workers: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        seed_samples: bool = True,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        buffer: int | None = None,
        divided: bool | None = None,
        **unknown: Never,
    ) -> None:
        _refuse_keywords(unknown)
        require_count("batch_size", batch_size, optional=batch_sampler is not None)
        require_count("workers", workers, least=0)
        require_count("seed", seed, least=0, optional=True)
        require_count("buffer", buffer, optional=True)
        require(not (shuffle and sampler is not None), "Give a Loader shuffle or a sampler.")
        require(
            batch_sampler is None or (sampler is None and not (batch_size or shuffle or drop_last)),
            "A batch_sampler decides the batches, so leave out batch_size, shuffle, sampler and "
            "drop_last.",
        )
        sampler, collate = (
            sampler if batch_sampler is None else batch_sampler,
            collate or default_collate,
        )
        require(
            not isinstance(sampler, DistributedSampler | Iterator)
            and not isinstance(getattr(batch_sampler, "sampler", None), DistributedSampler),
            "A Loader's sampler must give the whole epoch's indices, for all ranks, each time.",
        )
        require(
            buffer is None or (shuffle and is_stream(dataset)),
            "buffer is for a stream with shuffle=True. A dataset with indices is shuffled whole.",
        )
        require(divided is None or type(divided) is bool, "divided must be True, False or None.")
        require(
            not divided or is_stream(dataset),
            "divided is for a stream. Give a Loader the whole of a dataset with indices.",
        )
        self.dataset = dataset
        self.batch_size = batch_size
        self.given_seed = None if seed is None else int(seed)
        """The `seed` argument, or None if there was none."""
        self._seed = rng.default_seed.get() if seed is None else self.given_seed
        kind = f"{type(dataset).__name__} {batch_size} {shuffle}"
        self._default_seed = DefaultSeed(kind) if self._seed is None else None
        """It is chosen at the first use, since the ranks may not have met before."""
        self.must_resume = False
        """Set for a training's data, which is refused as soon as it shows that it can't resume."""
        self._batch: int | None = 0
        """It is None where it has yet to be worked out from the position."""
        self._epoch = 0
        self.position = 0
        """How many samples of this epoch all ranks together have been given."""
        self.examples = 0
        """This rank's samples in the last batch. At 0, the batch was a stand-in."""
        self._in_stream: StreamPosition | None = None
        self._order = ""
        self._limit: int | None = None
        self._is_together = True
        """It is False for a copy that one rank may draw from without the others."""
        self._batches: Iterator[tuple[BatchPosition, Any]] | None = None
        self._ending: object = None
        """Set from a `for` loop's last batch to that loop's end, while `epoch` stays behind."""
        self._loop: object = None
        """Stands for the `for` loop that is open."""
        self.draws: Draws | None = None
        """Follows a script's own loop over this loader, once a Checkpointer has adopted it."""
        self._is_restored = False
        """Whether a position has been loaded, and no batch drawn since."""
        self._is_in_a_state = self._was_left = False
        """A `for` loop that was left early is continued only by a loader whose state is saved."""
        self._first_length = None
        self._source: StreamBatches | IndexedBatches
        if is_stream(dataset):
            require(sampler is None, "A sampler gives indices, and a stream has none.")
            buffer = (buffer or _USUAL_BUFFER) if shuffle else 0
            self._source = StreamBatches(
                dataset, collate, buffer, workers, drop_last, seed_samples, divided
            )
            return
        own = OwnGenerators(dataset, collate)
        fetcher = Fetcher(dataset, collate, seed_samples=seed_samples, own=own)
        if fetcher.listeners:  # A dataset that is told the epoch may change its length with it.
            self._first_length = len(dataset)
        self._source = IndexedBatches(
            dataset, fetcher, batch_size, sampler, shuffle, drop_last, workers
        )

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. In a `for` loop it advances only when the loop ends."""
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch = epoch

    @property
    def batch(self) -> int:
        """The number of the next batch within its epoch, from 0."""
        if self._batch is None:
            if self.batch_size:
                self._batch = -(-self.position // self.batch_size)
            else:
                starts = self._indexed.batches_from(self.seed, self._next_epoch, 0)
                self._batch = sum(start < self.position for start in starts)
        return self._batch

    @property
    def seed(self) -> int:
        """The seed of the order and of the samples. A resume takes over the saved one."""
        if self._seed is None:
            assert self._default_seed
            self._seed = self._default_seed.choose()
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed, self._default_seed = seed, None

    def __len__(self) -> int:
        """Returns the number of batches in a whole epoch. Raises TypeError for a stream."""
        if isinstance(self._source, StreamBatches):
            raise TypeError("A Loader over a stream has no length.")
        return self._indexed.count()

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        batch = self._draw()
        return self._draw() if batch is _NO_BATCH else batch

    def __iter__(self) -> Iterator[Any]:
        place = self.draws.place_of_loop() if self.draws and self._is_restored else None
        if place is Place.ELSEWHERE:
            yield from self.restarted()
            return
        if self._ending == _RESUMED:  # The loop that was saved had no batch left, only its end.
            self._end_epoch(self._ending)
            if not self.draws:
                return
            self.draws.counts.restore(None)
            if place is not Place.NEXT_EPOCH:
                self.draws.before_rest()
                return
            self.draws.note_skipped_end()
        if self._was_left and not (self._is_in_a_state or self.draws):
            self._move_to(self._epoch + 1, 0)
        if self.draws:
            if self._is_restored and self.position and self.draws.opening == "for":
                self.draws.before_rest()
            self.draws.note_loop(self._epoch)
        counts = self.draws.counts if self.draws and self.draws.opening != "look" else Counts()
        if place is Place.NEXT_EPOCH and counts.would_have_dropped_one():
            self.skip(1)
        self._loop = this_loop = object()
        try:
            if (
                self.draws
                and counts is self.draws.counts
                and not counts.begin(
                    inspect.currentframe(),
                    is_resumed=self._is_restored and place is not Place.NEXT_EPOCH,
                    has_length=self._length is not None,
                )
            ):
                self._is_restored = False
                return
            if (batch := self._draw()) is _NO_BATCH:
                return
            while self.position:
                self._was_left, counts.given = True, counts.given + 1
                yield batch
                if self._ending is this_loop:  # The rest of this epoch has been skipped.
                    return
                batch = next(self)
            self._epoch, self._ending = self._epoch - 1, this_loop
            yield batch
            counts.end(is_exhausted=True)
        finally:
            self._end_epoch(this_loop)
            if self._loop is this_loop:
                self._loop = None
                counts.end(is_exhausted=False)

    def skip(self, batches: int) -> None:
        """Leaves out the next batches. Those of a stream are read, and all others aren't.

        A `for` loop ends if the rest of its epoch is left out. All ranks must skip alike.

        Args:
            batches: How many batches to leave out, which may reach into later epochs.
        """
        require_count("batches", batches, least=0)
        if not batches:
            return
        ending, self._epoch, self._ending = self._ending, self._next_epoch, None
        epoch, self._was_left = self._epoch, False
        if isinstance(self._source, IndexedBatches):
            self._move_to(*self._indexed.skip(self.seed, epoch, self.position, int(batches)))
        else:
            while batches:
                batches -= self._advance() is not _NO_BATCH
        self._ending = ending or (self._loop if self._epoch > epoch else None)
        self._epoch -= bool(self._ending)

    def state_dict(self) -> dict[str, Any]:
        """Reads the position after the last batch that was handed out.

        Returns:
            The epoch, the position in it, the seed and the dataset's length. For a stream, also
            where this rank stands in it, and its shuffle buffer.
        """
        self._is_in_a_state = True
        return {
            "epoch": self._next_epoch,
            "position": self.position,
            "seed": self.seed,
            "length": self._length,
            **({"in_last_batch": True} if self._ending else {}),
            **({"stream": self._in_stream.state_dict()} if self._in_stream else {}),
            **({"batch": self.batch} if self._in_stream else {}),
            **({"order": self._order} if self._order else {}),
            **self._source.generator_origins(),
        }

    def check_state_dict(self, state: dict[str, Any]) -> None:
        """Checks that a state fits, and changes nothing. A restore calls it before it loads.

        Args:
            state: What `state_dict` returned.

        Raises:
            MismatchError: The state is of data with another length, or of another kind, and
                `allow_change` doesn't have "data".
        """
        saved = state.get("length", "another kind of")
        if saved != self._length and not allows(DATA):
            raise MismatchError(
                f"The data's position was saved for {saved or 'a stream of'} samples, and this "
                f"dataset {f'has {self._length}' if self._length else 'is a stream'}. Resume with "
                'the same data, or start anew. If the change is meant, give allow_change=["data"].'
            )

    def fit_to_ranks(self, state: dict[str, Any], saved_by: SavedBy) -> dict[str, Any]:
        """Prepares a stream's state for another number of ranks. A restore calls it.

        Args:
            state: The saved state that this rank was given.
            saved_by: Returns the state of any share of the batch, out of a number of shares.

        Returns:
            A state for `load_state_dict`, through which that can read the other ranks' positions.
        """
        if self._length is not None or "stream" not in state:
            return state
        shares = state["stream"]["share"][1]
        if tuple(state["stream"]["share"]) == distributed.share():
            return state
        return state | {"stream_of": lambda share: saved_by(share, shares)["stream"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Moves to a saved position, and takes over its seed. The next batch comes from there.

        Where `allow_change` has "data", a seed that this loader was given stays. Other data then
        continues in the same epoch at the same position, or in the next epoch if it is too short.

        Args:
            state: What `state_dict` returned.

        Raises:
            MismatchError: The state is of other data, or is another rank's position in a stream.
        """
        self.check_state_dict(state)
        self._is_restored = self._is_in_a_state = True
        self._ending = self._loop = None
        if "seed" in state and not (allows(DATA) and self.given_seed is not None):
            self.seed = state["seed"]
        if state.get("length", "") == self._length:
            self._restore(state)
        else:
            self._take_up(state)
        if state.get("in_last_batch"):
            self._epoch, self._ending = self._epoch - 1, _RESUMED

    def batches_left(self) -> int | None:
        """Returns how many batches this epoch has left, or None without a fixed size and length."""
        if self._length is None or not self.batch_size or self._indexed.sampler is not None:
            return None
        return self.position and len(self) - -(-self.position // self.batch_size)

    def copy(self) -> Self:
        """Makes a loader that moves on its own, and that one rank may draw from without the others.

        Returns:
            A loader at the same position, over the same dataset.
        """
        twin = copy.copy(self)
        twin.must_resume, twin._loop = False, None
        twin._batches, twin._is_together, twin.draws = None, False, None
        return twin

    def restarted(
        self, samples: int | None = None, *, together: bool = True, seed: int | None = None
    ) -> Self:
        """Makes a copy that stands at the start of epoch 0.

        Args:
            samples: Ends each of the copy's epochs after at most this many samples.
            together: Whether all ranks will draw from their copies in step.
            seed: Takes the place of torch's seed, for a copy that must be alike in any process.

        Returns:
            The copy. This loader doesn't move.
        """
        twin = self.copy()
        twin._move_to(0, 0)
        twin._limit, twin._ending = samples, None
        twin._is_together, twin._was_left = together, False
        if seed is not None and self._default_seed:
            twin.seed = seed
        return twin

    def close(self) -> None:
        """Ends the workers. The next batch starts them again."""
        self._batches = None

    @property
    def _next_epoch(self) -> int:
        """The epoch of the next batch."""
        return self._epoch + bool(self._ending)

    @property
    def _length(self) -> int | None:
        if isinstance(self._source, StreamBatches):
            return None
        return len(self.dataset) if self._first_length is None else self._first_length

    @property
    def _indexed(self) -> IndexedBatches:
        """The source of batches, with the current `batch_size`, which a user may change."""
        assert isinstance(self._source, IndexedBatches)
        return dataclasses.replace(self._source, batch_size=self.batch_size)

    @property
    def _share(self) -> Share:
        return Share(*distributed.share(), self.batch_size or 1)

    def _draw(self) -> Any:
        if self._ending:
            self._end_epoch(self._ending)
        self._is_restored = self._was_left = False
        if self.draws:
            self.draws.before_draw()
        batch = self._advance()
        if self.draws:
            self.draws.after_draw(batch)
        return batch

    def _advance(self) -> Any:
        # The iterator is taken out meanwhile, so that a batch that raises is tried afresh.
        batches, self._batches = self._batches or self._start(), None
        after, batch = next(batches)
        self._batch = self.batch + 1 if after.position else 0
        self._epoch, self.position, self.examples, self._in_stream, self._order = after
        self._batches = batches
        return batch

    def _move_to(self, epoch: int, position: int) -> None:
        self.close()
        if epoch != self._epoch or not position:
            self._order = ""
        self._epoch, self.position, self._in_stream = epoch, position, None
        self._batch = None if position else 0

    def _restore(self, state: dict[str, Any]) -> None:
        in_stream, position = None, state["position"]
        if "stream" in state:
            in_stream = position_on_rank(state["stream"], state.get("stream_of"), self._share)
            position = position if in_stream else 0
        self._move_to(state["epoch"], position)
        self._in_stream, self._order = in_stream, state.get("order", "")
        if in_stream:
            self._batch, self.must_resume = state.get("batch"), True
        self._source.restore_origins(state)

    def _take_up(self, state: dict[str, Any]) -> None:
        """Moves to the place in this data that is nearest to a position in other data."""
        epoch, position = state.get("epoch", 0), state.get("position", 0)
        if "length" not in state:  # Other loaders count batches.
            position *= self.batch_size or 1
        self._move_to(epoch, 0)
        if isinstance(self._source, StreamBatches):
            while self._epoch == epoch and self.position < position:
                self._advance()
        elif self._indexed.batches_from(self.seed, epoch, position):
            self._move_to(epoch, position)
        else:
            self._move_to(epoch + 1, 0)

    def _end_epoch(self, loop: object) -> None:
        """Advances the epoch, unless `loop` was abandoned earlier and is only now being closed."""
        if self._ending is loop:
            self._epoch, self._ending = self._epoch + 1, None

    def _start(self) -> Iterator[tuple[BatchPosition, Any]]:
        if isinstance(self._source, IndexedBatches):
            here = BatchPosition(self._epoch, self.position, 0, order=self._order)
            return self._indexed.start(self.seed, here, self._limit)
        self._seed = self.seed
        # A copy draws them, so that no cycle keeps a dropped loader's workers alive.
        return copy.copy(self)._of_stream(self._source)

    def _of_stream(self, stream: StreamBatches) -> Iterator[tuple[BatchPosition, Any]]:
        ranks = distributed.data_ranks() if self._is_together else distributed.Ranks(alone=True)
        position, in_stream = self.position, self._in_stream
        for epoch in itertools.count(self._epoch):
            seed = rng.derive(self.seed, epoch)
            in_stream = stream.confirm_position(in_stream, epoch, seed, ranks)
            position = position if in_stream else 0
            limit = self._limit and self._limit - position
            drawn = None
            must_resume = self.must_resume or bool(self.draws)
            for drawn in stream.epoch(
                epoch, seed, self._share, in_stream, ranks, limit, must_resume=must_resume
            ):
                position += drawn.total
                where = (epoch, position) if drawn.position else (epoch + 1, 0)
                yield BatchPosition(*where, drawn.examples, drawn.position), drawn.batch
            if drawn is None:
                yield BatchPosition(epoch + 1, 0, 0), _NO_BATCH
            in_stream = None


def _refuse_keywords(names: Iterable[str]) -> None:
    for name in names:
        if name not in _INSTEAD_OF:
            raise TypeError(f"Loader() got an unexpected keyword argument {name!r}")
    if advice := [f"A Loader has no {name}. {_INSTEAD_OF[name]}" for name in names]:
        raise UsageError(" ".join(advice))
