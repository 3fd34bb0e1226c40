"""Publishes a job's results. Each file is replaced whole, so doing it twice leaves one of each."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from milepost.checkpoint import Checkpoint, folder_name, step_of
from milepost.run import scores
from milepost.run.events import event_file, write_events
from milepost.storage import Location

logger = logging.getLogger(__name__)


def log_end_of_evaluation(name: str, step: int, metrics: Mapping[str, float]) -> None:
    values = " ".join(f"{metric}={value:.6g}" for metric, value in metrics.items())
    logger.info("End of evaluation of step %d (%s): %s", step, name, values)


class Results:
    """The folder of one job, such as `eval_dev`."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def publish(
        self, step: int, metrics: Mapping[str, float], outputs: bytes | None = None
    ) -> None:
        self.folder.make_folder()
        if outputs is not None:
            scores.decoder_file(self.folder, step).write(outputs)
        write_events(self.folder, step, self.folder.name, metrics)
        # Last, since readers take this file to mean that the others are there.
        scores.write_score(self.folder, step, metrics)

    def withdraw_after(self, last_step: int) -> None:
        """Drops the results of steps that a roll-back has undone."""
        for step in scores.scored_steps(self.folder):
            if step > last_step:
                event_file(self.folder, step, self.folder.name).remove()
                scores.decoder_file(self.folder, step).remove()
                scores.score_file(self.folder, step).remove()

    def is_processed(self, checkpoint: Checkpoint) -> bool:
        line = self._processed().get(checkpoint.step, "")
        return line.split()[1:2] == [checkpoint.save_id or "-"]

    def mark_processed(self, checkpoint: Checkpoint, failure: str | None = None) -> None:
        outcome = f" failed: {' '.join(failure.split())}" if failure else ""
        line = f"{folder_name(checkpoint.step)} {checkpoint.save_id or '-'}{outcome}"
        lines = self._processed() | {checkpoint.step: line}
        self.folder.make_folder()
        text = "".join(f"{lines[step]}\n" for step in sorted(lines))
        (self.folder / scores.PROCESSED).write_text(text)

    def _processed(self) -> dict[int, str]:
        """Each step's line. Damaged ones are left out, which at worst scores a step again."""
        try:
            lines = scores.text_lines(self.folder / scores.PROCESSED)
        except FileNotFoundError:
            return {}
        steps = (step_of(line.partition(" ")[0]) for line in lines)
        return {step: line for step, line in zip(steps, lines, strict=True) if step is not None}
