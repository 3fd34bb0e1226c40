"""Sends a run's parameters and rows to Weights & Biases, for `trackers.sending`."""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from milepost.errors import import_extra
from milepost.trackers.outbox import Outbox, Row

STEP = "step"

_EXIT_CODES = {"running": 0, "finished": 0, "failed": 1}
_INTERRUPTED = 255
# All of this would describe the tracker's process, and not the trainer's.
_SETTINGS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}

_FILE_HEADER_BYTES, _BLOCK_BYTES = 7, 32768
_CHUNK_HEADER = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


class WandbRun:
    """A `TrackerRun` in Weights & Biases, online or offline.

    wandb's own step can't go back, and scores come late. So that step counts the rows that were
    sent, and the charts are drawn against a metric named `step`.
    """

    def __init__(self, outbox: Outbox, name: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = import_extra("wandb", "wandb")
        with suppress(Exception, SystemExit):  # It raises where its helper process has died.
            wandb.teardown(1)  # This ends whatever an earlier failure has left.
        # This would name the helper that has just ended, or one of the user's own program.
        os.environ.pop("WANDB_SERVICE", None)
        self._outbox, folder = outbox, outbox.folder.path
        self._run = wandb.init(
            id=outbox.id,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or name,
            # A job with another environment must still find the same run.
            project=outbox.notes.get("project"),
            entity=outbox.notes.get("entity"),
            dir=os.environ.get("WANDB_DIR") or (folder if isinstance(folder, Path) else None),
            settings=wandb.Settings(**_SETTINGS),
        )
        if self._run.disabled:
            self.row_count, self.address = 0, "nothing, since its mode is disabled"
            return
        if self._run.offline:
            # A kill loses what wandb had not yet written, so its files are asked.
            root = Path(self._run.settings.wandb_dir)
            files = root.glob(f"offline-run-*/run-{outbox.id}.wandb")
            self.row_count = max([outbox.notes.get("held", 0), *map(_rows_in, files)])
            self.address = f"offline, in {Path(self._run.dir).parent}"
        else:
            self.row_count, self.address = self._run.step, self._run.url
            outbox.note(project=self._run.project, entity=self._run.entity)
        self._run.define_metric(STEP, hidden=True)
        self._run.define_metric("*", step_metric=STEP, step_sync=False)

    def set_params(self, params: dict[str, Any]) -> None:
        """Updates the wandb run's config."""
        self._run.config.update(params, allow_val_change=True)

    def send(self, rows: list[Row]) -> None:
        """Logs each row as one of wandb's own steps."""
        for row in rows:
            frame = {STEP: row.step, "_timestamp": row.time}
            self._run.log(row.named | frame, step=self.row_count, commit=True)
            self.row_count += 1

    def close(self, state: str) -> None:
        """Finishes the wandb run with an exit code for `state`, and notes how many rows it has."""
        is_disabled = self._run.disabled
        self._run.finish(_EXIT_CODES.get(state, _INTERRUPTED))
        if not is_disabled:
            self._outbox.note(held=self.row_count)


def _rows_in(file: Path) -> int:
    """Returns how many rows had been sent when this offline file got its last one."""
    rows = (record.history for record in read_records(file) if record.HasField("history"))
    return max((row.step.num + 1 for row in rows), default=0)


def read_records(file: Path) -> Iterator[Any]:
    """Yields the intact records of a `.wandb` file, a LevelDB log that the client can't read."""
    record_type = import_extra("wandb.proto.wandb_internal_pb2", "wandb").Record
    data, at, pieces = file.read_bytes(), _FILE_HEADER_BYTES, b""
    while True:
        if (room := _BLOCK_BYTES - at % _BLOCK_BYTES) < _CHUNK_HEADER.size:
            at += room
        if at + _CHUNK_HEADER.size > len(data):
            return
        checksum, length, kind = _CHUNK_HEADER.unpack_from(data, at)
        at += _CHUNK_HEADER.size + length
        piece = data[at - length : at]
        if zlib.crc32(bytes([kind]) + piece) != checksum:
            return
        pieces += piece
        if kind in (_WHOLE, _LAST):
            yield record_type.FromString(pieces)
            pieces = b""
