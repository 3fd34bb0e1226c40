"""Makes and verifies an export's files in a local folder, before any of them is published."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError
from torch import nn

from milepost.errors import MilepostError, first_few, require
from milepost.export.formats import programs
from milepost.export.formats.onnx_programs import write_onnx
from milepost.export.formats.plain_weights import write_weights
from milepost.export.formats.pretrained import Builder, write_pretrained
from milepost.export.graph import quietly
from milepost.export.signatures import NamedSignature
from milepost.export.verification import summarize_error
from milepost.log import Logger
from milepost.run.publishing import RECORD

logger = Logger(__name__)

Result = TypeVar("Result")

_ADVICE = "Give the task a signatures method that avoids this, or pass --formats weights."


class Draft:
    """The files of one export, as they are being written to the empty local `folder`.

    Only the kinds in `formats` are written. If the model doesn't allow one that is `optional`, it
    is left out with a warning, and `skipped` has the reason by file name. Any other failure raises
    MilepostError.
    """

    def __init__(self, folder: Path, formats: Collection[str], optional: Collection[str]) -> None:
        self._folder, self._formats, self._optional = folder, formats, optional
        self._claimed = {RECORD}
        self.skipped: dict[str, str] = {}
        self.left_out: list[str] = []
        """The tensors and modules that the pretrained format doesn't have."""

    @property
    def files(self) -> list[Path]:
        """The files and folders that have been written so far."""
        return sorted(self._folder.iterdir())

    def add_weights(self, model: nn.Module, step: int | None) -> None:
        """Writes `model.safetensors`, if the weights format is wanted."""
        if "weights" in self._formats:
            path = self._claim("model.safetensors")
            try:
                write_weights(model, path, step)
            except Exception as error:
                raise _refusal(path, error, "Leave weights out of --formats.") from error

    def add_pretrained(self, model: nn.Module, build: Builder) -> None:
        """Writes the folder that `from_pretrained` loads. Call it before `add_companions`.

        The model loses its wrappers. `build` makes the untrained model, to compare with.
        """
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
        """Writes the files that the signatures ask to have beside them, such as a vocabulary."""
        contents: dict[str, bytes] = {}
        for entry in entries:
            for name, content in entry.signature.files.items():
                data = content.encode() if isinstance(content, str) else content
                if contents.get(entry.prefix + name) != data:  # Signatures may share a file.
                    contents[entry.prefix + name] = data
                    self._claim(entry.prefix + name).write_bytes(data)

    def add_dynamic(self, entry: NamedSignature) -> None:
        """Traces a signature once, and writes its portable and ONNX files, where wanted."""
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
        """Writes a signature's static bfloat16 program. It casts the model, so call it last."""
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
            self.skipped[path.name] = summarize_error(error)
            logger.notice("%s is left out: %s.", path.name, summarize_error(error))
            return None


def _refusal(path: Path, error: Exception, advice: str) -> MilepostError:
    # safetensors has its own class for a failed write.
    if isinstance(error, OSError | SafetensorError):
        advice = f"Files are first made in {path.parent.parent}: set TMPDIR to use another folder."
    return MilepostError(f"{path.name} can't be exported: {summarize_error(error)}. {advice}")
