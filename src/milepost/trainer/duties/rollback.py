"""Goes back to a good checkpoint after a divergence.

The decision is written down before anything is deleted, so the next start can finish a roll-back
that a kill has cut short. Later checkpoints carry it too, in case that record is lost.
"""

from __future__ import annotations

from typing import Any

from milepost.checkpoint import CheckpointWriter, checkpoints
from milepost.errors import DivergedError
from milepost.experiment.experiment import Experiment
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.run.records import Rollback, read_rollbacks
from milepost.run.withdrawing import withdraw_after
from milepost.runtime.distributed import Ranks
from milepost.trainer.duties.duty import Fault

logger = Logger(__name__)


class Rollbacks:
    """A run's roll-backs: it decides on each, carries it out, and knows the data that they skip."""

    def __init__(self, run: RunDirectory, experiment: Experiment, ranks: Ranks) -> None:
        self._run, self._experiment, self._ranks = run, experiment, ranks
        self._file = run.rollbacks
        self._entries: list[Rollback] = ranks.on_rank_zero(lambda: read_rollbacks(self._file) or [])
        self.skipped = self._skipped_draws()

    def decisions(self) -> list[dict[str, Any]]:
        """What a checkpoint keeps of them: only what an undisturbed run would have the same."""
        return [
            {"step": entry["step"], "to_step": entry["to_step"], "skipped": entry["skipped"]}
            for entry in self._entries
        ]

    def repair(self, carried: list[dict[str, Any]]) -> None:
        """Rebuilds a record that lacks what the restored checkpoint carries.

        A roll-back that came after that checkpoint is decided again, when its fault comes again.
        """
        if is_lost := self.decisions()[: len(carried)] != carried:
            self._entries = [
                Rollback(**decision, reason="not known", retire=[], done=True)  # type: ignore[typeddict-item]
                for decision in carried
            ]
            self.skipped = self._skipped_draws()

        def rewrite() -> None:
            if is_lost or (not self._entries and self._is_damaged()):
                logger.trouble(
                    "%s is damaged or missing. It is rebuilt with the %d roll-backs that the "
                    "checkpoint knows of.",
                    *(self._file, len(carried)),
                )
                self._write(self._entries)

        self._ranks.on_rank_zero(rewrite)

    def decide(self, fault: Fault) -> None:
        """Records a roll-back, or raises where none is left."""
        allowed = self._experiment.divergence.rollbacks
        done = sum(entry["step"] > entry["to_step"] for entry in self._entries)  # Not a fork's.
        if done >= allowed:
            advice = "Lower the learning rate, or allow"
            advice += " more" if done else ""
            raise DivergedError(
                f"Training diverged at step {fault.step}: {fault.reason}"
                f"{f', after {done} roll-backs' if done else ''}. {advice} roll-backs past bad "
                "data with --divergence.rollbacks N."
            )
        self._entries = self._ranks.on_rank_zero(lambda: self._record(fault))
        self.skipped = self._skipped_draws()

    def carry_out(self, writer: CheckpointWriter) -> None:
        """Removes the checkpoints and scores that the last roll-back undoes, unless it has."""

        def retire() -> None:
            entry = self._entries[-1]
            existing = checkpoints(self._run.train)
            writer.retire(c for c in existing if c.save_id in entry["retire"])
            withdraw_after(self._run, entry["to_step"])
            self._write([*self._entries[:-1], entry | {"done": True}])

        if self._entries and not self._entries[-1]["done"]:
            self._ranks.on_rank_zero(retire)
            self._entries[-1]["done"] = True

    def _record(self, fault: Fault) -> list[Rollback]:
        window = self._experiment.divergence.skip_steps
        existing = [checkpoint for checkpoint in checkpoints(self._run.train) if checkpoint.save_id]
        steps = [found.step for found in existing if found.step < fault.step and found.is_resumable]
        # Only saves on the interval, so that an interrupted run goes where an undisturbed one does.
        steps = list(filter(self._experiment.is_on_save_interval, steps)) or steps
        if not steps:
            raise DivergedError(
                f"Training diverged at step {fault.step} ({fault.reason}), and no earlier "
                "checkpoint is left to go back to."
            )
        target = max((step for step in steps if step <= fault.step - window), default=steps[0])
        draws = (draw for draw in range(fault.draw, 0, -1) if draw not in self.skipped)
        entry: Rollback = {
            "step": fault.step,
            "reason": fault.reason,
            "to_step": target,
            "skipped": [next(draws) for _ in range(min(window, fault.step - target))],
            "retire": [c.save_id for c in existing if c.save_id and c.step > target],
            "done": False,
        }
        self._write([*self._entries, entry])
        logger.notice(
            "Training diverged at step %d: %s. Going back to step %d, and skipping that data.",
            *(fault.step, fault.reason, target),
        )
        return [*self._entries, entry]

    def _skipped_draws(self) -> frozenset[int]:
        return frozenset(draw for entry in self._entries for draw in entry["skipped"])

    def _is_damaged(self) -> bool:
        return self._file.exists() and read_rollbacks(self._file) is None

    def _write(self, entries: list[Rollback]) -> None:
        self._file.write_record({"count": len(entries), "rollbacks": entries})
