"""Proves a resume by the steps that it redoes anyway.

The first steps after each save leave a small *trace*: the generators, the rates, and a few values
of the batches and the weights. A resume from that checkpoint takes the same steps again, and stops
the run before it saves if they come out otherwise. Values are compared loosely, so that rounding
never stops a run, and on other hardware or software only the rates are.

What a script draws between a save and its next batch, as for an evaluation, a resume may not draw
again. So the generators are also noted at that batch, and a resume sets them there.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from milepost.checkpoint import Checkpoint, StateIndex
from milepost.data import rng
from milepost.data.batches import leaves
from milepost.device import accelerator
from milepost.errors import MismatchError
from milepost.run.directory import RunDirectory
from milepost.runtime import distributed
from milepost.runtime.distributed import Ranks
from milepost.runtime.threads import WaitableThread
from milepost.tensors.dtensors import local_part
from milepost.tensors.optimizers import parameters_of

Trace = dict[str, Any]

_STEPS = 2
_TENSORS = 4
_VALUES = 64
_TOLERANCE = 0.25
"""By how much of its own size an update may differ. Rounding explains far less."""

_CAUSES = {
    "data": (
        "its data differs",
        "The data has changed, or it has a position or randomness that isn't in the state",
    ),
    "optimizer": (
        "its learning rate differs",
        "The schedule has changed, or it depends on something that isn't in the state",
    ),
    "generators": (
        "it has drawn other random numbers",
        "Something seeds or draws between resume and the loop, or only in a process's first step",
    ),
    "code": (
        "it has changed the weights otherwise",
        "The code or the data has changed, or a variable that the loop changes isn't in the state",
    ),
}


class RedoneSteps:
    """Traces the steps after each save, and compares them after a resume. Each rank has its own."""

    def __init__(self, run: RunDirectory, ranks: Ranks, allowed: Collection[str]) -> None:
        self._file = run.own / "traces" / f"{ranks.rank}.json"
        self._ranks, self._allowed = ranks, allowed
        self._index = StateIndex({})
        self._noted: dict[str, Any] = {}
        """The traces since the last save. A new dict replaces it at each change."""
        self._saving: Future[Checkpoint] | None = None
        self._expected: dict[str, Any] = {}
        self._left = self._to_compare = 0
        self._batches: list[list[float]] = []
        self._first_weights: list[float] = []
        self._writing = threading.Lock()
        self._thread: WaitableThread | None = None

    def follow(self, state: Mapping[str, Any]) -> None:
        """Takes the state whose optimizers are traced."""
        self._index = StateIndex(state)

    def note_save(self, saving: Future[Checkpoint]) -> None:
        """Begins to trace the steps after a save, which may still be in flight."""
        self._saving, self._noted, self._expected = saving, {}, {}
        self._left, self._batches = _STEPS if self._index.optimizers else 0, []
        saving.add_done_callback(lambda _: self._write())

    def note_resume(self, checkpoint: Checkpoint, *, compares: bool) -> None:
        """Reads the traces that the steps after this checkpoint have left, if there are any."""
        found = {}
        with suppress(OSError):
            found = self._file.read_record() or {}
        resumed: Future[Checkpoint] = Future()
        resumed.set_result(checkpoint)
        self.note_save(resumed)
        if compares and found.get("save_id") == checkpoint.save_id:
            self._expected = found
        self._to_compare = self._left * int(self._ranks.largest([bool(self._expected)])[0])
        self._first_weights = self._weights() if self._expected else []

    def before_draw(self) -> None:
        """At the first batch after a save, notes the generators. After a resume, sets them."""
        if self._left == _STEPS and "generators" not in self._noted:
            if self._is_alike and "generators" in self._expected:
                rng.set_state_from_text(self._expected["generators"])
            self._noted = self._noted | {"generators": rng.state_as_text()}

    def after_draw(self, batch: Any) -> None:
        """Notes a few values of a batch, if this step is traced."""
        if self._left and len(self._batches) < _TENSORS:
            arrays = (x for x in leaves(batch) if isinstance(x, torch.Tensor | np.ndarray))
            self._batches.append([v for x in islice(arrays, _TENSORS) for v in _sample(x)])

    def end_step(self, step: int) -> None:
        """Traces the step if it is due. Raises MismatchError if it has come out otherwise."""
        if not self._left:
            return
        number, self._left = str(_STEPS - self._left), self._left - 1
        trace = self._trace()
        if self._to_compare:
            self._to_compare -= 1
            self._ranks.together(lambda: self._compare(step, self._expected.get(number), trace))
        self._noted = self._noted | {number: trace}
        if number not in self._expected:
            self._write_soon()

    def close(self) -> None:
        """Waits for a trace that is being written."""
        if self._thread:
            self._thread.wait()
        self._index = StateIndex({})

    @property
    def _is_alike(self) -> bool:
        return self._expected.get("machine") == self._machine()

    def _machine(self) -> str:
        device = self._index.device or accelerator.CPU
        return f"{accelerator.name_of(device)}, {distributed.world_size()}, {torch.__version__}"

    def _trace(self) -> Trace:
        batches, self._batches = self._batches, []
        groups = [group for each in self._index.optimizers for group in each.param_groups]
        # Python's own generator is left out, since libraries' threads draw from it at any time.
        state = rng.RNG().state_dict()
        own = state.get(accelerator.in_use() or "") or [torch.zeros(0)]
        states = state["torch"], own[state.get("own_device", 0)]
        digest = xxhash.xxh3_64(b"".join(each.numpy().tobytes() for each in states))
        digest.update(repr(state["numpy"]["state"].get("pos")).encode())
        return {
            "data": [value for batch in batches for value in batch],
            "optimizer": [float(group.get("lr") or 0) for group in groups],
            "generators": digest.hexdigest(),
            "code": self._weights(),
        }

    def _weights(self) -> list[float]:
        """Samples the largest tensors. A bias's gradient may be nothing but rounding."""
        return [value for tensor in self._largest() for value in _sample(tensor)]

    def _largest(self) -> list[torch.Tensor]:
        trained = (p for each in self._index.optimizers for p in parameters_of(each))
        usable = [p for p in trained if p.requires_grad and not torch.nn.parameter.is_lazy(p)]
        return sorted(usable, key=lambda parameter: -parameter.numel())[:_TENSORS]

    def _compare(self, step: int, then: Trace | None, now: Trace) -> None:
        if not then:
            return
        differs = {"optimizer": not _are_close(then["optimizer"], now["optimizer"], 1e-6)}
        if self._is_alike:
            differs["data"] = not _are_close(then["data"], now["data"], 1e-2)
            differs["generators"] = then["generators"] != now["generators"]
            differs["code"] = self._is_other_update(then["code"], now["code"])
        # A difference spreads in the order of `_CAUSES`, so the first one explains the others.
        if (first := next((name for name in _CAUSES if differs.get(name)), None)) is None:
            return
        allowing = {"optimizer": {"optimizer", "schedule"}, "data": {"data"}}.get(first, set())
        if {"code", *allowing}.intersection(self._allowed) or (
            first == "code" and "data" in self._allowed
        ):
            self._expected = {}
            return
        difference, cause = _CAUSES[first]
        raise MismatchError(
            f"Step {step} isn't what it was before the resume: {difference}. {cause}. Nothing has "
            f'been saved. If the change is meant, give allow_change=["{_NAMES[first]}"]. To accept '
            "a resume that can't be exact, give exact=False."
        )

    def _is_other_update(self, then: list[float], now: list[float]) -> bool:
        if not len(then) == len(now) == len(self._first_weights) > 0:
            return False
        first, before, after = map(np.array, (self._first_weights, then, now))
        kinds = (torch.finfo(p.dtype).eps for p in self._largest() if p.is_floating_point())
        rounding = 2 * max(kinds, default=0.0) * np.linalg.norm(first)
        size = max(np.linalg.norm(before - first), np.linalg.norm(after - first))
        return bool(np.linalg.norm(after - before) > _TOLERANCE * size + rounding)

    def _write_soon(self) -> None:
        self._thread = WaitableThread(self._write, "milepost-traces")
        if not self._thread.start():
            self._thread = None

    def _write(self) -> None:
        """Runs on any thread. A trace that isn't written only leaves a resume unproven."""
        with self._writing, suppress(OSError):
            saving, noted = self._saving, self._noted
            is_current = saving is self._saving and "0" in noted
            if saving and is_current and saving.done() and not saving.exception():
                facts = {"save_id": saving.result().save_id, "machine": self._machine()}
                self._file.parent.make_folder()
                self._file.write_record(facts | noted, durable=False)


_NAMES = {"data": "data", "optimizer": "optimizer", "generators": "code", "code": "code"}


def _sample(array: torch.Tensor | np.ndarray[Any, Any]) -> list[float]:
    """Returns evenly spaced values of a tensor or an array, or none if it has no plain numbers."""
    if isinstance(array, np.ndarray):
        is_real = array.dtype.kind in "biuf"
        values = array.flat[:: 1 + array.size // _VALUES | 1].tolist() if is_real else []
    else:
        local = local_part(array).detach()
        is_dense = type(local) is torch.Tensor and local.layout is torch.strided
        if not is_dense or local.is_nested or local.is_meta or local.is_complex():
            return []
        values = local.reshape(-1)[:: 1 + local.numel() // _VALUES | 1].tolist()
    return [float(value) if math.isfinite(value) else 0.0 for value in values]


def _are_close(then: list[float], now: list[float], tolerance: float) -> bool:
    if len(then) != len(now):
        return False
    before, after = np.array(then), np.array(now)
    return bool(np.linalg.norm(after - before) <= tolerance * np.linalg.norm(before))
