"""Refuses to resume an experiment whose code has been edited to learn something else.

After a kill, the redone steps show such an edit. A run that has finished or had a signal leaves
none to redo. So if the code has changed at all, the run's very first step is taken again, in
memory. An edit that leaves its loss as it was is harmless.
"""

from __future__ import annotations

import gc
import math
from contextlib import suppress
from typing import Any

import xxhash

from milepost.checkpoint import newest_first
from milepost.data import rng
from milepost.errors import DamagedError, MilepostError, MismatchError
from milepost.experiment.config import changes, params, provenance
from milepost.lifecycle.implicit_state import record_of
from milepost.lifecycle.redone_steps import machine_of
from milepost.run.directory import RunDirectory
from milepost.runtime.allowances import CODE, DATA
from milepost.tensors.sketches import are_alike, sketch_weights
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage import transitions
from milepost.trainer.stage.active import ActiveStage
from milepost.trainer.stage.learner import StepOutcome

_TOLERANCE = 1e-3


class FirstStep:
    """Notes the loss of a run's first step, and compares it with what edited code makes of that."""

    def __init__(self, context: TrainerContext, run: RunDirectory) -> None:
        self._context, self._run = context, run
        self._code = provenance.source_hash(context.experiment)
        self.notes: dict[str, Any] = {}
        """What to add to each checkpoint's record."""

    def take(self, stage: ActiveStage) -> StepOutcome:
        """Takes step 1 with a stage that has its first weights."""
        context, weights = self._context, sketch_weights(stage.model)
        outcome = stage.take_step(stage.task_at(1))
        learning = changes.learning_params(params.flatten(context.experiment))
        setup = params.to_text({k: v for k, v in learning.items() if k not in changes.LENGTH})
        setup += f"{context.numerics} {machine_of(context.job.device)}"
        loss = outcome.metrics.get("loss")
        self.notes["first_step"] = {
            "code": self._code,
            "setup": xxhash.xxh3_64_hexdigest(ascii(setup).encode()),
            "weights": weights,
            "loss": float(loss.value) if loss else math.nan,
        }
        return outcome

    def compare(self) -> None:
        """Before a resume: raises MismatchError if an edit has changed the first step's loss."""
        context, ranks = self._context, self._context.ranks
        if not (then := ranks.on_rank_zero(self._read)):
            return
        self.notes["first_step"] = then
        if then["code"] == self._code:
            return
        rng.seed_all(rng.derive(context.job.seed, "training", context.job.rank))
        # The warm start or the first stage's data may be gone by now.
        with suppress(MilepostError, OSError):
            stage = transitions.start_first_stage(context, None)
            self.take(stage)
            stage.close()
            del stage
        gc.collect()
        now = ranks.broadcast(self.notes["first_step"], 0)
        is_comparable = then["setup"] == now["setup"] and are_alike(then["weights"], now["weights"])
        is_allowed = not context.allowances.is_exact or context.allowances.names & {CODE, DATA}
        has_changed = math.isfinite(then["loss"]) and not math.isclose(
            then["loss"], now["loss"], rel_tol=_TOLERANCE
        )
        if is_comparable and has_changed and not is_allowed:
            raise MismatchError(
                f"The code has changed since {self._run} was last trained, and learns something "
                f"else: the loss of its first step was {then['loss']:.6g} and is now "
                f"{now['loss']:.6g}. {context.allowances.advice(CODE)}"
            )

    def _read(self) -> dict[str, Any] | None:
        for checkpoint in newest_first(self._run.train):
            with suppress(DamagedError):
                return record_of(checkpoint).get("first_step")
        return None
