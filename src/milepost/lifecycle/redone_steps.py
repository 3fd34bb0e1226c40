"""Proves a resume by the steps that it redoes anyway.

The first steps after each save leave a small *trace*: the generators, the rates, and a few values
of the batches and the weights. A resume from that checkpoint takes the same steps again, and stops
the run before it saves if they come out otherwise. Values are compared loosely, so that rounding
never stops a run, and on other hardware or software only the rates are.

What a script draws between a save and its next batch, as for an evaluation, a resume may not draw
again. So the generators are also noted at that batch, and a resume sets them there.
"""

from __future__ import annotations

import json
import struct
import threading
from collections.abc import Callable, Mapping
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
from milepost.device import accelerator, cuda
from milepost.errors import MismatchError
from milepost.run.directory import RunDirectory
from milepost.runtime import distributed
from milepost.runtime.allowances import CODE, DATA, OPTIMIZER, SCHEDULE, Allowances
from milepost.runtime.distributed import Ranks
from milepost.runtime.threads import WaitableThread
from milepost.tensors.dtensors import local_part
from milepost.tensors.optimizers import parameters_of

Trace = dict[str, Any]
Values = Callable[[], list[float]]
"""Returns numbers that were asked for earlier, so that the loop never waits for a GPU's."""

_FORMAT = 2
"""Raise it when a trace changes, since only those of one format can be compared."""
_STEPS = 2
_TENSORS = 4
_VALUES = 64
_TOLERANCE = 0.25
"""By how much of its own size an update may differ. Rounding explains far less."""

_CAUSES = {
    "data": (
        "its data differs",
        "The data has changed, or it has a position or randomness that isn't in the state",
        DATA,
    ),
    "optimizer": (
        "its learning rate differs",
        "The schedule has changed, it depends on something that isn't in the state, or the script "
        "has passed over an epoch's end",
        *(OPTIMIZER, SCHEDULE),
    ),
    "generators": (
        "it has drawn other random numbers",
        "Something seeds or draws between resume and the loop, or only in a process's first step",
        CODE,
    ),
    "code": (
        "it has changed the weights otherwise",
        "The code or the data has changed, or a variable that the loop changes isn't in the state",
        *(CODE, DATA),
    ),
}
"""For each part of a trace: the difference, its likely cause, and the changes that explain it."""


class RedoneSteps:
    """Traces the steps after each save, and compares them after a resume. Each rank has its own."""

    def __init__(self, run: RunDirectory, ranks: Ranks) -> None:
        self._file = run.traces / f"{ranks.rank}.json"
        self._ranks, self._allowed, self._setup = ranks, Allowances(), ""
        self._index = StateIndex({})
        self._noted: dict[str, Any] = {}
        """The traces since the last save. A new dict replaces it at each change."""
        self._saving: Future[Checkpoint] | None = None
        self._expected: dict[str, Any] = {}
        self._left = self._to_compare = 0
        self._batches: list[Values] = []
        self._sampled: list[torch.Tensor] = []
        self._first_weights = ""
        self._writing = threading.Lock()
        self._thread: WaitableThread | None = None

    def follow(self, state: Mapping[str, Any]) -> None:
        """Takes the state whose optimizers are traced."""
        self._index = StateIndex(state, with_tensors=False)
        self._sampled = self._largest() if self._left else []

    def note_save(self, saving: Future[Checkpoint]) -> None:
        """Begins to trace the steps after a save, which may still be in flight."""
        self._saving, self._noted, self._expected = saving, {}, {}
        self._left, self._batches = _STEPS if self._index.optimizers else 0, []
        self._sampled = self._largest()
        saving.add_done_callback(lambda _: self._write())

    def begin(self, checkpoint: Checkpoint | None, setup: str, allowed: Allowances | None) -> None:
        """Reads the traces that the steps after the resumed checkpoint have left, if any.

        Only those with the same `setup` are compared, and none without `allowed`.
        """
        setup = f"{_FORMAT} {setup}"
        self._setup, self._allowed, found = setup, allowed or self._allowed, {}
        if checkpoint is None:
            self._left = self._to_compare = 0
            return
        with suppress(OSError):
            found = self._file.read_record() or {}
        resumed: Future[Checkpoint] = Future()
        resumed.set_result(checkpoint)
        self.note_save(resumed)
        if allowed and (found.get("save_id"), found.get("setup")) == (checkpoint.save_id, setup):
            self._expected = found
        self._to_compare = self._left * int(self._ranks.largest([bool(self._expected)])[0])
        self._first_weights = _packed(self._weights()()) if self._expected else ""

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
            self._batches.append(_joined([_sample(x) for x in islice(arrays, _TENSORS)]))

    def end_step(self, step: int) -> None:
        """Traces the step if it is due. Raises MismatchError if it has come out otherwise."""
        if not self._left:
            return
        number, self._left = str(_STEPS - self._left), self._left - 1
        trace = self._trace()
        if self._to_compare:
            self._to_compare -= 1
            self._ranks.together(lambda: self._compare(step, self._expected.get(number), trace()))
        self._noted = self._noted | {number: trace}
        # A save that is still in flight writes the traces as it ends.
        if number not in self._expected and self._saving and self._saving.done():
            self._write_soon()

    def close(self) -> None:
        """Waits for a trace that is being written."""
        if self._thread:
            self._thread.wait()
        self.follow({})

    @property
    def has_traces(self) -> bool:
        """Whether the steps that follow this resume are compared."""
        return bool(self._expected)

    @property
    def _is_alike(self) -> bool:
        return self._expected.get("machine") == machine_of(self._index.device)

    def _trace(self) -> Callable[[], Trace]:
        batches, self._batches = _joined(self._batches), []
        groups = [group for each in self._index.optimizers for group in each.param_groups]
        # Python's own generator is left out, since libraries' threads draw from it at any time.
        devices = accelerator.generator_states()
        digest = xxhash.xxh3_64(torch.get_rng_state().numpy().data)
        if own := devices.get(accelerator.in_use() or ""):
            digest.update(own[devices["own_device"]].numpy().data)
        digest.update(rng.numpy_position())
        rates, weights = _joined([_sample(group.get("lr")) for group in groups]), self._weights()
        return lambda: {
            "data": _packed(batches()),
            "optimizer": _packed(rates()),
            "generators": digest.hexdigest(),
            "code": _packed(weights()),
        }

    def _weights(self) -> Values:
        """Samples the largest tensors. A bias's gradient may be nothing but rounding."""
        return _joined(list(map(_sample, self._sampled)))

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
        difference, cause, *allowing = _CAUSES[first]
        if self._allowed.names.intersection([*allowing, CODE]):
            self._expected = {}
            return
        raise MismatchError(
            f"Step {step} isn't what it was before the resume: {difference}. {cause}. Nothing has "
            f"been saved. {self._allowed.advice(allowing[0])}"
        )

    def _is_other_update(self, then: str, now: str) -> bool:
        if not len(then) == len(now) == len(self._first_weights) > 0:
            return False
        first, before, after = map(_unpacked, (self._first_weights, then, now))
        kinds = (torch.finfo(p.dtype).eps for p in self._sampled if p.is_floating_point())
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
                facts = {
                    "save_id": saving.result().save_id,
                    "machine": machine_of(self._index.device),
                }
                facts |= {k: v() if callable(v) else v for k, v in noted.items()}
                self._file.parent.make_folder()
                text = json.dumps(facts | {"setup": self._setup})
                self._file.remove()  # ext4 writes a file out at once if it replaces another.
                self._file.write(text.encode(), durable=False)


def machine_of(device: torch.device | None) -> str:
    """Names the hardware and the software on which the same step gives the same numbers."""
    name = accelerator.name_of(device or accelerator.CPU)
    return f"{name}, {distributed.world_size()}, {torch.__version__}"


def _sample(array: Any) -> Values:
    """Takes evenly spaced values of a tensor, an array or a number, if it has plain ones."""
    if type(array) is float:
        return [array].copy
    if not isinstance(array, torch.Tensor):
        flat = np.asarray(array).flat
        is_real = flat.base.dtype.kind in "biuf"
        return flat[:: 1 + len(flat) // _VALUES | 1].tolist if is_real else list
    local = local_part(array).detach()
    is_dense = type(local) is torch.Tensor and local.layout is torch.strided
    if not is_dense or local.is_nested or local.is_meta or local.is_complex():
        return list
    some = local.reshape(-1)[:: 1 + local.numel() // _VALUES | 1]
    if not some.is_cuda:
        return some.tolist().copy
    fetched = cuda.fetch(some.clone())
    return lambda: fetched().tolist()


def _joined(samples: list[Values]) -> Values:
    return lambda: [value for sample in samples for value in sample()]


def _packed(values: list[float]) -> str:
    """Written out in decimal, the numbers would cost more than all the rest of a trace."""
    return struct.pack(f"<{len(values)}d", *values).hex()


def _unpacked(text: str) -> np.ndarray:
    values = np.frombuffer(bytes.fromhex(text), "<f8")
    return np.where(np.isfinite(values), values, 0)


def _are_close(then: str, now: str, tolerance: float) -> bool:
    if len(then) != len(now):
        return False
    before, after = _unpacked(then), _unpacked(now)
    return bool(np.linalg.norm(after - before) <= tolerance * np.linalg.norm(before))
