"""Notices that a rank waits in a call that another will never make, as after `if rank == 0:`.

No length of time tells that from a slow rank, so it goes by what the other rank does in place of
that call: another of Milepost's, the end of its loop, or a collective of the training which the
waiting rank hasn't begun. A rank that stands still says so in the process group's store, and one
that waits reads only its two neighbours' posts, since some caller is next to a rank that isn't one.
"""

import json
import threading
import weakref
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from milepost.runtime.channel import Channel

ADVICE = (
    "All ranks must make the same calls, so none may stand under `if rank == 0:`. For one rank to "
    "save alone, make its Checkpointer with collective=False."
)

_TICK_SECONDS = 0.5
_SIGHTINGS = 3
"""How many fresh posts must agree, since a collective takes a moment to end on every rank."""

_Post = dict[str, Any]


class CallWatch:
    """Watches one rank's channel from a thread, and disconnects it if its wait can never end."""

    def __init__(self, channel: Channel, rank: int, size: int) -> None:
        self.is_waiting = False
        """Whether the main thread is in a call on the channel."""
        self._channel, self._rank = weakref.ref(channel), rank
        self._neighbours = {(rank - 1) % size, (rank + 1) % size}
        # With a connection of its own, since the main thread may be waiting on the shared one.
        self._store = PrefixStore("calls", channel.store.clone())  # type: ignore[attr-defined]
        self._sightings: dict[int, tuple[object, set[int]]] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="milepost-calls", daemon=True)
        self._thread.start()
        # A daemon thread that is in torch's code when the interpreter ends aborts the process.
        self._stop = weakref.finalize(channel, _stop, self._closed, self._thread)

    def close(self, *, is_finished: bool) -> None:
        """Stops watching. `is_finished` says that this rank's loop has ended without an error."""
        self._stop()
        if is_finished:
            with suppress(RuntimeError):
                self._store.set("finished", str(self._rank))

    def cause(self) -> str | None:
        """Returns why the channel has failed, if that is for a call that not all ranks made."""
        with suppress(RuntimeError):
            if self._store.check(["cause"]):
                return f"{self._store.get('cause').decode()} {ADVICE}"
            if self._store.check(["finished"]):
                other = int(self._store.get("finished"))
                return f"{self._missed_by(other)}: it has finished. {ADVICE}"
        return None

    def _missed_by(self, other: int) -> str:
        return f"Rank {self._rank} is in a call such as save, which rank {other} hasn't made"

    def _run(self) -> None:
        before, tick = None, 0
        with suppress(RuntimeError):  # The store has gone, and with it the job.
            while not self._closed.wait(_TICK_SECONDS):
                now, tick = self._position(), tick + 1
                if now and now == before and (self.is_waiting or now["is_pending"]):
                    self._store.set(str(self._rank), json.dumps(now | {"tick": tick}))
                    if self.is_waiting and (cause := self._find_cause(now)):
                        self._store.set("cause", cause)
                        if channel := self._channel():
                            channel.abort()
                        return
                before = now

    def _position(self) -> _Post | None:
        if not (channel := self._channel()):
            return None
        trained, is_pending = _training_collectives()
        calls = dict(channel.latest.copy())
        return {"calls": calls, "trained": trained, "is_pending": is_pending}

    def _find_cause(self, own: _Post) -> str | None:
        number = max(own["calls"], default=0)
        for other in self._neighbours:
            if not (number and self._store.check([str(other)])):
                continue
            post = json.loads(self._store.get(str(other)))
            if (kind := post["calls"].get(str(number))) and kind != own["calls"][number]:
                return f"Ranks {self._rank} and {other} wait for each other in different calls."
            is_behind = max(map(int, post["calls"]), default=0) < number
            if is_behind and post["is_pending"] and post["trained"] > own["trained"]:
                places = number, post["trained"]
                if self._sightings.get(other, [None])[0] != places:
                    self._sightings[other] = places, set()
                (ticks := self._sightings[other][1]).add(post["tick"])
                if len(ticks) >= _SIGHTINGS:
                    return f"{self._missed_by(other)}: it waits in the training's next collective."
        return None


def _stop(closed: threading.Event, thread: threading.Thread) -> None:
    closed.set()
    if thread is not threading.current_thread():
        thread.join(1.0)


def _training_collectives() -> tuple[int, bool]:
    """How many operations the default group has begun, and whether a collective is under way.

    The count alone wouldn't do, since it includes sends, of which a pipeline's stages make
    different numbers. Only gloo is asked, through private names. Check them when torch is upgraded.
    """
    with suppress(AttributeError, LookupError, RuntimeError, ValueError):
        if dist.get_backend() == "gloo":
            c10d: Any = torch._C._distributed_c10d
            world: Any = dist.group.WORLD
            status = json.loads(c10d._dump_fr_trace_json(False, False))["pg_status"]["0"]
            is_pending = status["last_enqueued_collective"] != status["last_completed_collective"]
            return world._get_sequence_number_for_group(), is_pending
    return 0, False
