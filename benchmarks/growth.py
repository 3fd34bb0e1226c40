"""What ten times the bytes, the tensors and the kept checkpoints cost."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

import milepost as mp
from benchmarks import measuring
from benchmarks.contender import require_full
from benchmarks.measuring import Samples, alternating, milliseconds
from benchmarks.settings import Settings
from milepost.checkpoint import MANIFEST, folder_name

_FACTORS = {"1×": 1, "10×": 10}
_TENSORS_OF_BYTES = 50
_SAVES_PER_REPEAT = 10
_UNTIMED_SAVES = 3
"""Plain tensors are taken to be steady until a save has seen them change, then laid out anew."""


def measure(settings: Settings, samples: Samples) -> None:
    """Times saves and restores at a small size and at ten times that, along each dimension."""
    size = settings.size

    def state(tensors: int, elements: int) -> dict[str, Any]:
        weights = {f"w{n}": torch.ones(elements, device=settings.device) for n in range(tensors)}
        return {"weights": weights}

    elements = size.small_bytes // 4 // _TENSORS_OF_BYTES
    states = {name: state(_TENSORS_OF_BYTES, elements * n) for name, n in _FACTORS.items()}
    _save_and_restore("bytes", states, settings, samples)
    states = {name: state(size.few_tensors * n, 256) for name, n in _FACTORS.items()}
    _save_and_restore("tensors", states, settings, samples)
    _keep_many(state(4, 256), settings, samples)


def _save_and_restore(
    what: str, states: dict[str, dict[str, Any]], settings: Settings, samples: Samples
) -> None:
    root = settings.folder / what
    with ExitStack() as stack:
        savers = {name: stack.enter_context(mp.Checkpointer(root / name)) for name in states}
        for name, saver in savers.items():
            for step in range(_UNTIMED_SAVES):
                _save_and_prune(saver, step, _changed(states[name]))
        turns = list(alternating(list(states), settings.size.repeats))
        for step, name in enumerate(turns, _UNTIMED_SAVES):
            saving = milliseconds(partial(_save, savers[name], step, _changed(states[name])))
            samples.add(f"save by {what}, ms", name, saving)
            savers[name].wait()
        for name in turns:
            saver, state = savers[name], states[name]
            measuring.drop_from_cache(root / name)
            samples.add(f"restore by {what}, ms", name, milliseconds(partial(saver.resume, state)))
    measuring.remove(root)


def _keep_many(state: dict[str, Any], settings: Settings, samples: Samples) -> None:
    """Each timed save also deletes the oldest checkpoint."""
    root, size = settings.folder / "kept", settings.size
    kept = {name: size.few_kept * factor for name, factor in _FACTORS.items()}
    with ExitStack() as stack:
        savers = {
            name: stack.enter_context(mp.Checkpointer(root / name, keep=mp.Keep(last=count)))
            for name, count in kept.items()
        }
        for name, count in kept.items():
            for step in range(count):
                _save_and_prune(savers[name], step, _changed(state))
        turns = alternating(list(kept), size.repeats * _SAVES_PER_REPEAT)
        for step, name in enumerate(turns, max(kept.values())):
            saving = milliseconds(partial(_save_and_prune, savers[name], step, _changed(state)))
            samples.add("save by number kept, ms", name, saving)
    for name in alternating(list(kept), size.repeats):
        opening = milliseconds(partial(_open_and_resume, root / name, state))
        samples.add("open and resume by number kept, ms", name, opening)
    measuring.remove(root)


def mirror_many(settings: Settings, samples: Samples) -> None:
    """Times a small save until the mirror has it, with few checkpoints kept and with many."""
    state = {"weights": {f"w{n}": torch.ones(256, device=settings.device) for n in range(4)}}
    root, size = settings.folder / "mirrored", settings.size
    kept = {name: size.few_kept * factor for name, factor in _FACTORS.items()}
    root.mkdir()

    def save(name: str, step: int) -> None:
        _save(savers[name], step, _changed(state))
        while not (root / f"{name} mirror" / folder_name(step) / MANIFEST).exists():
            time.sleep(0.0005)

    with ExitStack() as stack:
        savers = {}
        for name, count in kept.items():
            options: Any = {"keep": mp.Keep(last=count), "mirror": root / f"{name} mirror"}
            savers[name] = stack.enter_context(mp.Checkpointer(root / name, **options))
            for step in range(count):
                save(name, step)
        turns = alternating(list(kept), size.repeats * _SAVES_PER_REPEAT)
        for step, name in enumerate(turns, max(kept.values())):
            saving = milliseconds(partial(save, name, step))
            samples.add("mirrored save by number kept, ms", name, saving)
    measuring.remove(root)


def _changed(state: dict[str, Any]) -> dict[str, Any]:
    for tensor in state["weights"].values():
        tensor.add_(1)
    measuring.synchronize()
    return state


def _save(saver: mp.Checkpointer, step: int, state: dict[str, Any]) -> None:
    require_full(saver.save(step, state).result())


def _save_and_prune(saver: mp.Checkpointer, step: int, state: dict[str, Any]) -> None:
    _save(saver, step, state)
    saver.wait()


def _open_and_resume(folder: Path, state: dict[str, Any]) -> None:
    with mp.Checkpointer(folder) as saver:
        saver.resume(state)
