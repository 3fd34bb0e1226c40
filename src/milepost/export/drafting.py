"""Makes and checks an export's files in a local folder, before any is published."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError
from torch import nn

from milepost.errors import MilepostError, first_few, require
from milepost.export.checking import reason
from milepost.export.formats import programs
from milepost.export.formats.onnx_programs import write_onnx
from milepost.export.formats.plain_weights import write_weights
from milepost.export.formats.pretrained import Builder, write_pretrained
from milepost.export.graph import quietly
from milepost.export.publishing import RECORD
from milepost.export.signatures import NamedSignature
from milepost.log import Logger

logger = Logger(__name__)

Result = TypeVar("Result")

_ADVICE = "Give the task a signatures method that avoids this, or pass --formats weights."


class Staging:
    """A format in `optional` is left out, with a warning, where the model doesn't allow it."""

    def __init__(self, folder: Path, formats: Collection[str], optional: Collection[str]) -> None:
        self._folder, self._formats, self._optional = folder, formats, optional
        self._claimed = {RECORD}
        self.skipped: dict[str, str] = {}
        self.left_out: list[str] = []
        """The tensors and modules that the pretrained format doesn't have."""

    @property
    def files(self) -> list[Path]:
        return sorted(self._folder.iterdir())

    def add_weights(self, model: nn.Module, step: int | None) -> None:
        if "weights" in self._formats:
            path = self._claim("model.safetensors")
            try:
                write_weights(model, path, step)
            except Exception as error:
                raise _refusal(path, error, "Leave weights out of --formats.") from error

    def add_pretrained(self, model: nn.Module, build: Builder) -> None:
        """Call it before `add_companions`. The model loses its wrappers."""
        # Both formats have a model.safetensors, with other keys.
        folder = self._claim("pretrained") if "weights" in self._formats else self._folder
        try:
            self.left_out = write_pretrained(model, folder, build)
        except Exception as error:
            advice = "Try the weights format."
            raise _refusal(self._folder / "The pretrained format", error, advice) from error
        self._claimed.update(file.name.lower() for file in self.files)
        if self.left_out:
            logger.notice(
                "The pretrained format leaves out %s, which training hasn't changed.",
                first_few(self.left_out),
            )

    def add_companions(self, entries: list[NamedSignature]) -> None:
        contents: dict[str, bytes] = {}
        for entry in entries:
            for name, content in entry.signature.files.items():
                data = content.encode() if isinstance(content, str) else content
                if contents.get(entry.prefix + name) != data:  # Signatures may share a file.
                    contents[entry.prefix + name] = data
                    self._claim(entry.prefix + name).write_bytes(data)

    def add_dynamic(self, entry: NamedSignature) -> None:
        endings = {"portable": "pt2", "onnx": "onnx"}
        paths = {
            kind: self._claim(f"{entry.stem}.{ending}")
            for kind, ending in endings.items()
            if kind in self._formats
        }
        if not paths:
            return
        traced = self._attempt("trace", next(iter(paths.values())), partial(programs.trace, entry))
        assert traced is not None
        writers = {
            "portable": partial(programs.write_portable, traced),
            "onnx": partial(write_onnx, entry, traced),
        }
        for kind, path in paths.items():
            self._attempt(kind, path, partial(writers[kind], path))

    def add_accelerated(self, entry: NamedSignature) -> None:
        path = self._claim(f"{entry.stem}_accel.pt2")
        self._attempt("accel", path, partial(programs.write_accelerated, entry, path))

    def _claim(self, name: str) -> Path:
        # Some file systems ignore case.
        require(
            name.lower() not in self._claimed,
            f"Two of this export's files would be named {name}. Rename a signature or its file.",
        )
        self._claimed.add(name.lower())
        return self._folder / name

    def _attempt(self, kind: str, path: Path, action: Callable[[], Result]) -> Result | None:
        try:
            with quietly():
                return action()
        except MilepostError:
            raise
        except Exception as error:  # Tracing fails in many ways.
            if kind not in self._optional or isinstance(error, OSError):
                raise _refusal(path, error, _ADVICE) from error
            for leftover in (path, path.with_name(f"{path.name}.data")):
                leftover.unlink(missing_ok=True)
            self.skipped[path.name] = reason(error)
            logger.notice("%s is left out: %s.", path.name, reason(error))
            return None


def _refusal(path: Path, error: Exception, advice: str) -> MilepostError:
    # safetensors has its own class for a failed write.
    if isinstance(error, OSError | SafetensorError):
        advice = f"Files are first made in {path.parent.parent}: set TMPDIR to use another folder."
    return MilepostError(f"{path.name} can't be exported: {reason(error)}. {advice}")
