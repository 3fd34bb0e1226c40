"""Sends a run's parameters and rows to MLflow, for `trackers.sending`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any, TypeVar

from milepost.errors import MilepostError, import_extra
from milepost.experiment.config.params import show
from milepost.scrubbing import without_secrets
from milepost.trackers.outbox import Outbox, Row

T = TypeVar("T")

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # The client's own retries take minutes, and `sending` retries anyway.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
_ID_TAG, _ROW_COUNT_TAG = "milepost.id", "milepost.rows"
_STATUS = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED"}
_MOST_METRICS, _MOST_PARAMS, _LONGEST_NAME, _LONGEST_VALUE = 900, 50, 240, 6000


class MlflowRun:
    """A `TrackerRun` in MLflow, found again or created. A tag counts the rows that it holds.

    The tag is stored after the rows, so a kill may have a batch sent again. MLflow's databases then
    drop it, since its times and values are the same.
    """

    def __init__(self, outbox: Outbox, name: str) -> None:
        os.environ.update(_DEFAULTS | dict(os.environ))
        self._mlflow = import_extra("mlflow", "mlflow")
        self._client = self._mlflow.MlflowClient()
        run = self._noted_run(outbox) or self._find_or_create(outbox, name)
        self._id = run.info.run_id
        if run.info.lifecycle_stage != "active":
            raise MilepostError(
                f"Its run {self._id} has been deleted. Restore it, or delete "
                f"{outbox.folder / 'mlflow.json'} to have everything sent to a new one."
            )
        outbox.note(run_id=self._id)
        self._client.update_run(self._id, status="RUNNING")
        self._first_params: dict[str, str] = dict(run.data.params)
        self._tags = set(run.data.tags)
        self.row_count = int(run.data.tags.get(_ROW_COUNT_TAG, 0))
        self.address = f"run {self._id} at {without_secrets(self._mlflow.get_tracking_uri())}"

    def set_params(self, params: dict[str, Any]) -> None:
        """Logs new parameters. MLflow's can't change, so a change becomes a tag `changed.<key>`."""
        entities, new, changed = self._mlflow.entities, {}, {}
        for key, value in params.items():
            name, text = _name(key), (value if isinstance(value, str) else show(value))
            text = text[:_LONGEST_VALUE]
            if name not in self._first_params:
                new[name] = text
            elif self._first_params[name] != text or f"changed.{name}" in self._tags:
                changed[f"changed.{name}"] = text
        for batch in _batches([entities.Param(*pair) for pair in new.items()], _MOST_PARAMS):
            self._client.log_batch(self._id, params=batch, synchronous=True)
        for batch in _batches([entities.RunTag(*pair) for pair in changed.items()], _MOST_PARAMS):
            self._client.log_batch(self._id, tags=batch, synchronous=True)
        self._first_params |= new
        self._tags.update(changed)

    def send(self, rows: list[Row]) -> None:
        """Logs the rows in batches that MLflow accepts, and stores the count after each."""
        entities = self._mlflow.entities
        widest = max((len(row.metrics) for row in rows), default=0)
        for group in _batches(rows, max(1, _MOST_METRICS // (widest or 1))):
            metrics = [
                entities.Metric(_name(name), value, int(row.time * 1000), row.step)
                for row in group
                for name, value in row.named.items()
            ]
            for batch in _batches(metrics, _MOST_METRICS):
                self._client.log_batch(self._id, metrics=batch, synchronous=True)
            self._client.set_tag(
                self._id, _ROW_COUNT_TAG, self.row_count + len(group), synchronous=True
            )
            self.row_count += len(group)

    def close(self, state: str) -> None:
        """Marks the MLflow run as ended, unless the trainer is still running."""
        if state != "running":
            self._client.set_terminated(self._id, _STATUS.get(state, "KILLED"))

    def _noted_run(self, outbox: Outbox) -> Any:
        """Returns the run noted earlier, or None if there is none or the store doesn't have it."""
        try:
            return outbox.notes.get("run_id") and self._client.get_run(outbox.notes["run_id"])
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _find_or_create(self, outbox: Outbox, name: str) -> Any:
        """Searches before it creates, since a kill may come between making a run and noting it."""
        experiment = self._experiment_id()
        found = self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{outbox.id}'")
        if found:
            return found[0]
        began = int(outbox.rows[0].time * 1000)
        return self._client.create_run(experiment, began, {_ID_TAG: outbox.id}, name)

    def _experiment_id(self) -> str:
        if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
            return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))


def _name(name: str) -> str:
    """Returns a name that MLflow accepts, since a refused one would hold up every later row."""
    parts = re.sub(r"[^\w/.: -]", "_", name[:_LONGEST_NAME]).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def _batches(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
