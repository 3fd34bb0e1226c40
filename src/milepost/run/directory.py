"""The layout of a run directory, the only interface between jobs. Reading it imports no code."""

from __future__ import annotations

import re
import time
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from milepost.checkpoint import (
    MANIFEST,
    Checkpoint,
    checkpoints,
    find_manifest,
    is_attached_item,
    shelf_of,
    store_of,
)
from milepost.errors import MilepostError, UsageError, require, suggest
from milepost.log import Logger
from milepost.run.records import RecordFormat, number, read_rollbacks
from milepost.scrubbing import quoted, without_secrets
from milepost.storage import Location, Place, locate

logger = Logger(__name__)

TRIAL_STOPPED = "its trial was stopped"

JobKind = Literal["controller", "trainer", "eval", "decoder"]

_SIDECAR = re.compile(r"(eval|decoder)_([A-Za-z0-9][A-Za-z0-9_-]{0,60})")


class ParameterChange(TypedDict):
    """A parameter that was given another value at a resume."""

    key: str
    old: Any
    new: Any
    time: float


class RunRecord(TypedDict, total=False):
    """`run.json`. docs/reference/run-directory.md describes each field."""

    format_version: int
    source: dict[str, Any] | None
    not_importable: str | None
    overrides: dict[str, Any]
    overridden: dict[str, Any]
    source_hash: str
    working_directory: str
    threads: int
    world_size: int
    params: dict[str, Any]
    keeps_urls: bool
    changes: list[ParameterChange]
    epoch: dict[str, int]
    """`batches` and `accumulate`. Only in a run that has counted in epochs."""
    steps: int
    """The run's length, beside `epoch`. Where `epochs` sets it, `params` has none."""


def steps_of(record: RunRecord) -> int:
    """The run's length, or 0 where it isn't known."""
    return int(number(record.get("params"), "steps") or number(record, "steps"))


RUN_FORMAT = RecordFormat[RunRecord](
    version=1,
    required={"params": dict, "overrides": dict},
    requires_version=True,
    too_new=(
        "has format version {found}, and this Milepost reads up to {supported}. "
        "Upgrade Milepost to open it."
    ),
    repair=(
        "If this is a run, delete that file and give the run's first command again: "
        "the checkpoints will be used."
    ),
)


class Job(NamedTuple):
    """One process of a run. An evaluator or a decoder has the `split` of the data that it reads."""

    name: str
    kind: JobKind
    split: str = ""


def parse_job(name: str) -> Job:
    """Returns the job that a name such as `eval_dev` stands for, or raises UsageError."""
    if name == "controller":
        return Job(name, "controller")
    if name == "trainer":
        return Job(name, "trainer")
    if match := _SIDECAR.fullmatch(name):
        return Job(name, "eval" if match[1] == "eval" else "decoder", match[2])
    hint = suggest(name, ["controller", "trainer", "eval_dev", "decoder_dev"])
    raise UsageError(
        f"There is no job {quoted(name)}.{hint} Jobs are controller, trainer, eval_<split> and "
        "decoder_<split>."
    )


class RunDirectory:
    """Names the files of a run, and reads and writes its own records.

    A *plain* directory is a Checkpointer's or a plug-in's. It has its checkpoints and its log at
    the top, among the user's own files, so all else goes into its hidden folder. Where the
    top is a host's, those two lie there as well.
    """

    def __init__(self, place: Place, is_plain: bool = False) -> None:
        self.root, self.is_plain = locate(place), is_plain
        self.own = store_of(self.root) if is_plain else self.root
        """The folder in which every name is Milepost's."""
        self.record_file = self.own / "run.json"
        self.control = self.own / "control"
        records = self.own if is_plain else self.root / "train"
        self.record_copy = records / "run.copy.json"
        self.rollbacks = records / "rollbacks.json"
        self.exported = self.own / "exported_ckpts"
        self.inference = self.own / "inference_graphs"
        self.trackers = self.own / "trackers"
        self.jobs = self.own / ("jobs" if is_plain else ".jobs")
        """Each job's status, and requests to the trainer."""
        self.traces = self.own / ("traces" if is_plain else ".traces")
        """What the steps after the last save came to, for a resume to compare its own with."""
        self.stop_request = self.jobs / "stop.json"
        self.unfinished_fork = self.own / ".fork.unfinished"
        """Exists from the first file that `fork` writes until the last."""

    @cached_property
    def train(self) -> Location:
        """The folder of the checkpoints. For a plain directory, only a look at it can tell."""
        return shelf_of(self.root) if self.is_plain else self.root / "train"

    @property
    def address(self) -> tuple[str, bool]:
        """The arguments from which another process makes the same RunDirectory."""
        return self.root.address, self.is_plain

    def __str__(self) -> str:
        return str(self.root)

    @property
    def argument(self) -> object:
        """What to give `command_line` for this run. A URL keeps options such as its endpoint."""
        return self if isinstance(self.root.path, Path) else without_secrets(self.root.address)

    def sidecar(self, job: str) -> Location:
        return self.own / job

    def sidecar_names(self) -> list[str]:
        return [name for name in self.own.names() if _SIDECAR.fullmatch(name)]

    def read_record(self) -> RunRecord | None:
        """`run.json`; None where no run has started here."""
        return RUN_FORMAT.read(self.record_file, self.record_copy)

    def write_record(self, record: RunRecord) -> None:
        RUN_FORMAT.write(self.record_file, self.record_copy, record)

    def damaged_records(self) -> list[str]:
        """A sentence for each lost record of the run itself. Each job answers for its own."""
        problems = RUN_FORMAT.problems(self.record_file, self.record_copy)
        if self.rollbacks.exists() and read_rollbacks(self.rollbacks) is None:
            problems.append(f"{self.rollbacks} is damaged. The next start rebuilds it.")
        if self.stop_request.exists() and self.steps_to_stop_under() is None:
            problems.append(f"{self.stop_request} is damaged. The next start rebuilds it.")
        return problems

    def refuse_unfinished_fork(self) -> None:
        require(
            not self.unfinished_fork.exists(),
            f"The fork into {self} hasn't finished. If it was cut short, give its command again.",
        )

    def wait_for_record(self, timeout: float | None) -> None:
        """For a sidecar that was started before its trainer."""
        started = time.monotonic()
        if not self.read_record():
            logger.info("Waiting for a run in %s: no trainer has started there yet.", self)
        while not self.read_record():
            if timeout and time.monotonic() - started > timeout:
                raise MilepostError(f"No run started in {self} in {timeout:g} s.")
            time.sleep(self.root.poll_seconds)

    def request_stop(self, steps: int) -> None:
        """Passes on a trial's wish to stop. The request lapses if the run's `steps` change."""
        self.jobs.make_folder()
        self.stop_request.write_record({"reason": TRIAL_STOPPED, "steps": steps})

    def stop_reason(self, steps: int) -> str | None:
        return TRIAL_STOPPED if self.steps_to_stop_under() == steps else None

    def steps_to_stop_under(self) -> int | None:
        """The run's `steps` when it was asked to stop. None where no request can be read."""
        steps = (self.stop_request.read_record() or {}).get("steps")
        return steps if isinstance(steps, int) else None


def find_checkpoints(path: str, *, with_exports: bool = False) -> list[Checkpoint]:
    """Those of a checkpoint, its manifest, a directory of them or a run, oldest first."""
    location = locate(path)
    if location.name == MANIFEST:
        location = location.parent
    if find_manifest(location) or is_attached_item(location):
        return [Checkpoint(location)]
    run = RunDirectory(location)
    folders = [location, run.train, *([run.exported, run.exported / "best"] * with_exports)]
    found = list(dict.fromkeys(one for folder in folders for one in checkpoints(folder)))
    require(
        found, f"{location} {'holds no checkpoint' if location.exists() else 'does not exist'}."
    )
    return found
