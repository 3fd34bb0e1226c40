"""What both trainers need around a Checkpointer. A *host* is the library whose loop runs."""

from __future__ import annotations

import importlib
import inspect
import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import milepost as mp
from milepost.checkpoint import Overlap, ScoreName
from milepost.errors import STOP_SIGNALS, require, suggest
from milepost.log import Logger
from milepost.run.metrics_log import FILE_NAME, WAITING_FILE
from milepost.runtime.distributed import Ranks
from milepost.scrubbing import comparable, without_secrets
from milepost.storage import locate

logger = Logger(__name__)


def import_host(name: str) -> ModuleType:
    """Imports a host, or names the extra that installs it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which isn't installed. In your clone of Milepost, run: "
            f'pip install ".[{name.partition(".")[0]}]"',
            name=error.name,
        ) from None


def require_methods(owner: type, signatures: Mapping[str, str], *, tested: str) -> None:
    """Refuses a host whose private methods, each given as its parameters' names, have changed."""
    for name, expected in signatures.items():
        method = getattr(owner, name, None)
        found = list(inspect.signature(method).parameters)[1:] if callable(method) else None
        if found != expected.split():
            version = sys.modules[owner.__module__.partition(".")[0]].__version__
            raise mp.UsageError(
                f"Milepost relies on {owner.__name__}.{name}({', '.join(expected.split())}), which "
                f"has {'gone' if found is None else 'changed'} in version {version}. "
                f"Install {tested}, which is tested, or a newer Milepost."
            )


@dataclass(frozen=True)
class Options:
    """The keywords that Milepost adds to a host's trainer."""

    every: mp.Every | None = None
    keep: mp.Keep | None = None
    overlap: Overlap = "auto"
    memory: int | None = None
    mirror: str | Path | None = None

    def __post_init__(self) -> None:
        if getattr(self.every, "epochs", None):
            raise mp.UsageError(
                "every can't count epochs here, since the trainer has its own setting for that: "
                'save_strategy="epoch" in transformers, and ModelCheckpoint(every_n_epochs=…) in '
                "Lightning. Use that, or give every in steps or seconds."
            )

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> Self:
        """Removes ours from a constructor's keywords, and leaves the host's."""
        ours = {f.name: keywords.pop(f.name) for f in fields(cls) if f.name in keywords}
        mirror = ours.get("mirror")
        # The script may change its working directory before it trains, or between two fits.
        if mirror and isinstance(mirror, str | os.PathLike) and ":/" not in str(mirror):
            ours["mirror"] = os.path.abspath(os.path.expanduser(mirror))
        return cls(**ours)

    @property
    def metric(self) -> str | None:
        """The score by which `keep` ranks the checkpoints, if it does."""
        return self.keep.metric if self.keep and self.keep.best else None

    def open(
        self, directory: str | Path, hosts_keep: mp.Keep, listeners: Iterable[object] = ()
    ) -> mp.Checkpointer:
        extra: dict[str, Any] = {"mirror": self.mirror} if self.mirror else {}
        return mp.Checkpointer(
            directory,
            every=self.every,
            keep=hosts_keep if self.keep is None else self.keep,
            overlap=self.overlap,
            memory=self.memory,
            listeners=listeners,
            **extra,
        )

    def check_metric(self, saver: mp.Checkpointer, logged: Collection[str]) -> None:
        """Refuses a `Keep.metric` that the host doesn't log, and that can't be a sidecar's.

        The store is left to judge a name like a sidecar's, such as `validation/loss`.
        """
        metric = self.metric
        saver.checks_metric = bool(metric and metric not in logged)
        prefixes = {"", *(ScoreName.parse(name).scorer for name in logged)}
        if metric and ScoreName.parse(metric).scorer in prefixes:
            require_logged("Keep ranks by", metric, logged)


def require_logged(who: str, metric: str, logged: Collection[str]) -> None:
    require(
        metric in logged,
        f"{who} {metric!r}, which this run doesn't log, so its best checkpoint wouldn't be kept."
        f"{suggest(metric, logged)} It logs: {', '.join(sorted(logged)) or 'nothing'}.",
    )


class StopSignals:
    """Within its `with`, a stop signal is only noted, so that the loop can save between steps.

    Every rank enters it once the process group is up. A second Ctrl-C raises KeyboardInterrupt.
    """

    def __enter__(self) -> Self:
        self._received = 0
        self._ranks = Ranks()
        is_main = threading.current_thread() is threading.main_thread()
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [n for n in STOP_SIGNALS if not (under_nohup and n == signal.SIGHUP)]
        self._before = {n: signal.signal(n, self._note) for n in numbers if is_main}
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for number, handler in self._before.items():
            if signal.getsignal(number) == self._note:  # A callback may have put back its own.
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._ranks.close()
        if self._received and kind is None:  # It came after the last step, and still means stop.
            raise mp.Interrupted(self._received)

    def agreed(self) -> int:
        """The signal that any rank has had, or 0. All ranks ask at the same points."""
        return int(self._ranks.largest([self._received])[0])

    def pass_on(self, number: int) -> None:
        """Calls the handler that the script had for this signal, such as one that requeues it."""
        handler = self._before.get(signal.Signals(number))
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, None)

    def _note(self, number: int, _frame: object) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = self._received or number


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """How the settings that both runs have differ, in words. Credentials may be rotated."""
    return [
        f"{name} was {without_secrets(before[name], name)!s:.60} "
        f"and is {without_secrets(value, name)!s:.60}"
        for name, value in now.items()
        if comparable(before.get(name, value), name) != comparable(value, name)
    ]


def numbers_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Hosts also log text, tables and arrays, which are no scores."""
    numbers = {}
    for name, value in metrics.items():
        if not isinstance(value, str):
            with suppress(TypeError, ValueError, RuntimeError):
                numbers[str(name)] = float(value)
    return numbers


class MetricsFile:
    """Appends to `metrics.jsonl`, for `milepost status` and `report`. Only for the first rank.

    As a Checkpointer's listener, it makes the rows durable before each checkpoint. Those that the
    log refuses go into a file of their own then, which the next start takes in.
    """

    def __init__(self, directory: Path | str) -> None:
        self._folder = locate(directory)
        self._is_local = isinstance(self._folder.path, Path)  # A bucket can't be appended to.
        self._path, self._waiting = Path(self._folder.path, FILE_NAME), self._folder / WAITING_FILE
        self._separator = b"\n"  # A kill or a full disk may have torn the last line.
        self._held: list[bytes] = []
        """Rows that the disk hasn't taken yet."""
        self._error: OSError | None = None
        self._writing = threading.Lock()

    def begin(self) -> None:
        with suppress(FileNotFoundError):
            self._held = self._waiting.read().splitlines()

    def write(self, step: int, metrics: Mapping[str, Any], steps: int | None = None) -> None:
        if not self._is_local:
            return
        numbers = {k: v if math.isfinite(v) else str(v) for k, v in numbers_in(metrics).items()}
        row = numbers | {"step": step, "time": round(time.time(), 3)}
        with self._writing:
            self._held.append(json.dumps(row | {"steps": steps}).encode())
        self._write_held()

    def end(self, _step: int) -> None:
        """Raises MilepostError where the log lacks rows."""
        self._before_publishing()
        if self._held:
            message = (
                f"{self._path} lacks {len(self._held)} rows, as it can't be written: "
                f"{self._error}. The same command adds those that are in {self._waiting}."
            )
            logger.failure("%s", message)  # After a stop signal, the caller gets `Interrupted`.
            raise mp.MilepostError(message)

    def _before_publishing(self) -> None:
        """A resume logs no step up to its checkpoint again, so those must be durable before it."""
        held = self._write_held()
        if self._is_local:
            with suppress(OSError), self._path.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # The rows are still held, and `end` reports them.
                if held:
                    self._waiting.write(b"\n".join(held))
                else:
                    self._waiting.remove()

    def _write_held(self) -> list[bytes]:
        """Returns the rows that are still held."""
        with self._writing:
            try:
                while self._held:
                    with self._path.open("ab") as file:
                        file.write(self._separator + self._held[0] + b"\n")
                    del self._held[0]
                    self._separator, self._error = b"", None
            except OSError as error:
                if not self._error:
                    logger.trouble(
                        "%s can't be written for now, so its rows wait in memory: %s",
                        *(self._path, error),
                    )
                self._separator, self._error = b"\n", error.with_traceback(None)
            return list(self._held)
