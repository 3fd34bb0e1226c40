"""The Trainer's counters, log and callbacks as plain values, and back."""

from __future__ import annotations

import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers.trainer_callback import ExportableState

from milepost.scrubbing import LEFT_OUT, mask_credentials, without_secrets

_COUNTERS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step"),
)
_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")


@dataclass
class Position:
    """Where the loop stands. The host would work it out from the step, which a stream defeats."""

    epoch: int = 0
    steps: int = 0
    """Those taken in this epoch."""
    is_cut_short: bool = False
    """A callback has ended the epoch."""
    is_closed: bool = False
    """What follows an epoch's last step, such as an evaluation, has been done."""
    was_left: bool = False
    """It was closed only because the training stopped."""
    has_stopped_early: bool = False
    """An evaluation has ended the training, which running the command again mustn't undo."""

    def resume_point(self) -> tuple[int, int]:
        """Returns the epoch to resume in, and the steps of it that are done."""
        is_past = self.is_closed and not self.was_left
        return (self.epoch + 1, 0) if is_past else (self.epoch, self.steps)


def without_timings(metrics: dict[str, Any]) -> dict[str, Any]:
    """Returns the metrics less those that measure time, which differ between two equal runs."""
    return {name: value for name, value in metrics.items() if not name.endswith(_TIMINGS)}


def counters_of(trainer: Any, directory: Path) -> dict[str, Any]:
    """Returns the step, the best score and the trainer's other counters, for a checkpoint."""
    state = trainer.state
    best = state.best_model_checkpoint and os.path.realpath(state.best_model_checkpoint)
    return {name: getattr(state, name) for name in _COUNTERS} | {
        # By name alone, so that the directory can be moved.
        "best_model_checkpoint": best and best.removeprefix(f"{directory}/"),
        "current_flos": trainer.current_flos,
        "max_steps": state.max_steps,
    }


def restore_counters(trainer: Any, counters: dict[str, Any], directory: str) -> None:
    """Puts back what `counters_of` returned, for a run that now lies in `directory`."""
    for name in _COUNTERS:
        setattr(trainer.state, name, counters[name])
    trainer.current_flos = counters["current_flos"]
    best = counters["best_model_checkpoint"]
    is_relative = best and "/" not in best
    trainer.state.best_model_checkpoint = os.path.join(directory, best) if is_relative else best


class LogHistory:
    """The log as JSON in an array, which stays out of the manifest. Each entry is encoded once."""

    def __init__(self) -> None:
        self._lines: list[bytes] = []

    def encode(self, entries: list[dict[str, Any]]) -> np.ndarray[Any, Any]:
        # A callback may still add to the last entry.
        settled = max(0, min(len(self._lines), len(entries)) - 1)
        new = without_secrets(list(map(without_timings, entries[settled:])))
        self._lines[settled:] = [json.dumps(entry, default=_plain).encode() for entry in new]
        return np.frombuffer(bytearray(b"[%s]" % b",".join(self._lines)), np.uint8)

    @staticmethod
    def decode(text: np.ndarray[Any, Any]) -> list[dict[str, Any]]:
        return list(json.loads(text.tobytes()))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def callback_states(trainer: Any) -> dict[str, list[dict[str, Any]]]:
    """Returns the state of each callback that exports one, by class and without secrets."""
    return {
        name: [_scrubbed(callback.state()) for callback in callbacks]
        for name, callbacks in _callbacks_by_class(trainer).items()
    }


def _scrubbed(state: dict[str, Any]) -> dict[str, Any]:
    """A secret argument is left out whole, so that a resume leaves the script's own in place.

    Attributes may have changed in training, so there only what is surely a credential is masked.
    """
    scrubbed = dict(state)
    if "args" in state:
        arguments = state["args"].items()
        # In a list, a tensor is compared by identity.
        scrubbed["args"] = {k: v for k, v in arguments if without_secrets([v], k) == [v]}
    if "attributes" in state:
        scrubbed["attributes"] = {k: _masked(v, k) for k, v in state["attributes"].items()}
    return scrubbed


def _masked(value: Any, name: str) -> Any:
    """A value without credentials stays the same object, so that it keeps its type."""
    masked = mask_credentials(value, name)
    return value if [masked] == [value] else masked


def _unmasked(saved: Any, own: Any) -> Any:
    """Takes the script's `own` value wherever the checkpoint has a mask, and the rest as saved."""
    if isinstance(saved, str) and saved == LEFT_OUT:
        return own
    if type(saved) is dict:
        own = own if isinstance(own, dict) else {}
        return {key: _unmasked(item, own.get(key)) for key, item in saved.items()}
    if type(saved) in (list, tuple):
        own = own if isinstance(own, list | tuple) else ()
        return type(saved)(map(_unmasked, saved, itertools.chain(own, itertools.repeat(None))))
    return saved


def restore_callback_states(trainer: Any, states: dict[str, Any]) -> None:
    """In place, so that the script's own references to its callbacks stay good."""
    takes_arguments = trainer.args.restore_callback_states_from_checkpoint
    for name, callbacks in _callbacks_by_class(trainer).items():
        saved = states.get(name, [])
        # The stock trainer has a list only for several of one class, and adds to it at each save.
        latest = saved[-len(callbacks) :] if isinstance(saved, list) else [saved]
        for callback, state in zip(callbacks, latest, strict=False):
            arguments = state.get("args", {}) if takes_arguments else {}
            held = {key: value for key, value in arguments.items() if hasattr(callback, key)}
            for key, value in (held | state.get("attributes", {})).items():
                setattr(callback, key, _unmasked(value, getattr(callback, key, None)))


def has_run_out_of_patience(stock_state: Any) -> bool:
    """Returns whether early stopping had ended the run that a stock TrainerState is of."""
    saved = stock_state.stateful_callbacks.get("EarlyStoppingCallback", [])
    return any(
        state["attributes"]["early_stopping_patience_counter"]
        >= state["args"]["early_stopping_patience"]
        for state in (saved[-1:] if isinstance(saved, list) else [saved])
    )


def _callbacks_by_class(trainer: Any) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            found.setdefault(type(callback).__name__, []).append(callback)
    return found
