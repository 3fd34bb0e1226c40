"""The manifest, which lists a checkpoint's files, tensors and trees, and whose arrival commits it.

A manifest may be damaged or forged, so nothing in one is trusted unchecked. `decode` checks its
seal and its files. A tensor's entry is checked when it is asked for, so that listing stays fast.
"""

from __future__ import annotations

import json
import math
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import xxhash

from milepost.checkpoint.format import names, notes
from milepost.checkpoint.format.tensor_file import DTYPES, MAX_HEADER_BYTES, Shape, item_size
from milepost.errors import DamagedError, MilepostError, MismatchError, UsageError
from milepost.runtime import memory
from milepost.storage import ALIGNMENT, Location
from milepost.storage.failures import is_too_large

FORMAT_VERSION = 2
"""The newest that can be read. A manifest without attached files is still written as 1."""
MAX_BYTES = 256 << 20
MAX_NESTING = 64
MAX_DIMENSIONS = 64
MAX_CHUNK_BYTES = 1 << 30

_FIRST_LINE = re.compile(rb'\{"checksum":"([0-9a-f]{16})",\n')
_FILE_NAME = re.compile(r"[A-Za-z0-9_+-][A-Za-z0-9_+.-]{0,240}\.safetensors")

Node = Any
"""A JSON value that stands for a value of the state."""


def checksum(data: bytes | memoryview) -> str:
    """Returns the format's checksum of these bytes: XXH3-64, as 16 hex digits."""
    return xxhash.xxh3_64_hexdigest(data)


class Sharing(NamedTuple):
    """What a later save must know of a file to share it. Readers need none of it."""

    content: str
    """A digest of the header and of the tensors' fingerprints."""
    origin: str
    """The save that wrote the bytes."""
    revision: str
    """The file's size and time of modification, or its ETag, which show a later write to it."""
    unchecked: int
    """How often it has been shared since it was last written or read whole."""


class File(NamedTuple):
    """The manifest's entry for a file, with a checksum for each `chunk_size` bytes.

    An attached file has no header, and `attached.checksum_of_ends` for that one's checksum.
    """

    name: str
    size: int
    header_size: int
    header_checksum: str
    chunk_size: int
    checksums: list[str]
    sharing: Sharing | None = None
    """Only a file of steady tensors, which later saves may share, has this."""
    non_finite: int = 0
    """How many NaNs and infinities it holds. Those of an optimizer's state may not be counted."""
    places: tuple[Location, ...] = ()
    """Where an attached file may lie: at home, or moved out. The entry leaves this out."""

    @property
    def is_attached(self) -> bool:
        """Whether it is in another tool's format, under a name that the tool has chosen."""
        return not self.header_size

    def entry(self) -> dict[str, Any]:
        """Returns the entry as JSON."""
        fields = self._asdict()
        del fields["sharing"], fields["places"]
        if not self.non_finite:
            del fields["non_finite"]
        return fields | {"sharing": self.sharing._asdict()} if self.sharing else fields


class Piece(NamedTuple):
    """A box of a tensor, and the label of the file that holds it."""

    file: str
    offsets: Shape
    shape: Shape
    start: int | None = None
    """Where it lies in an attached file. A tensor file's header tells that."""
    strides: Shape | None = None
    """Its strides there, unless it is dense."""


class StoredTensor(NamedTuple):
    """A tensor as the manifest describes it, with pieces that cover it exactly once."""

    key: str
    """Its name within each file."""
    dtype: str
    shape: Shape
    pieces: list[Piece]


def encode_scores(scores: Mapping[str, Any]) -> dict[str, float | str]:
    """Returns scores as JSON, which has no NaN or infinity, so that those are spelt out.

    Raises UsageError unless each is one number, or a tensor of one, under a name.
    """
    if not isinstance(scores, Mapping):
        raise UsageError(f'Scores are a dict such as {{"loss": 0.5}}, not {scores!r:.80}.')
    encoded: dict[str, float | str] = {}
    for name, value in scores.items():
        try:
            if not isinstance(name, str) or isinstance(value, str):
                raise TypeError
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise UsageError(
                f"A score is one number under a name, but {name!r} is {value!r}."
            ) from None
        encoded[name] = number if math.isfinite(number) else str(number)
    return encoded


def decode_scores(encoded: Any) -> dict[str, float]:
    """Returns the scores that `encode_scores` has turned into JSON."""
    return {name: float(value) for name, value in encoded.items()}


def seal(fields: Mapping[str, Any]) -> bytes:
    """Returns the fields as a JSON object whose first line holds the checksum of the rest."""
    text = json.dumps(fields, separators=(",", ":"), allow_nan=False, check_circular=False)
    rest = text[1:].encode() + b"\n"
    return b'{"checksum":"%s",\n%s' % (checksum(rest).encode(), rest)


def is_sealed(data: bytes) -> bool:
    """Whether the data starts with a checksum that matches the rest, as `seal` writes it."""
    line = _FIRST_LINE.match(data)
    return line is not None and checksum(memoryview(data)[line.end() :]) == line[1].decode()


def unseal(data: bytes) -> dict[str, Any]:
    """Returns the fields of sealed data, for `seal` to take again. It checks nothing."""
    fields: dict[str, Any] = json.loads(data)
    del fields["checksum"]
    return fields


def encode(fields: Mapping[str, Any]) -> bytes:
    """Returns a sealed manifest of the current version. Raises UsageError if it is too large."""
    data = seal({"format_version": 2 if "items" in fields else 1, **fields})
    if len(data) > MAX_BYTES:
        raise UsageError(
            f"The state's plain values need a manifest of {len(data):,} bytes, and the limit is "
            f"{MAX_BYTES:,}. Keep large data in tensors or arrays."
        )
    return data


@dataclass
class Manifest:
    """A decoded manifest. `location` is its file, and `size` that file's bytes.

    Its methods raise DamagedError for a malformed entry.
    """

    location: Location
    save_id: str
    step: int
    time: float
    world_size: int
    scores: dict[str, float]
    files: dict[str, File]
    """The tensor files, by their labels, such as `model.0`."""
    parts: dict[str, list[Node]]
    """Each part's tree, or one for each rank where they differ."""
    size: int
    _tensors: dict[str, Any]
    _layouts: list[Any]
    _copies: list[Any] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    """The parts that were saved, and that retention has removed since."""
    items: list[str] = field(default_factory=list)
    """The attached files and folders, by the paths that other tools know them under."""
    is_hosted: bool = False
    """Whether those paths start in the directory of checkpoints, and not in this one's folder."""
    _twins: list[tuple[str, str, int]] = field(default_factory=list)
    _checked_tensors: dict[str, StoredTensor] = field(default_factory=dict)
    _checked_layouts: dict[tuple[int, Shape], list[Piece]] = field(default_factory=dict)
    _checked_copies: dict[int, dict[int, str]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """The size of all its files, but for the manifest."""
        return sum(file.size for file in self.files.values())

    @property
    def new_bytes(self) -> int:
        """The size of the files that this save wrote, and doesn't share with an earlier one."""
        files = self.files.values()
        return sum(f.size for f in files if not f.sharing or f.sharing.origin == self.save_id)

    @property
    def tensor_ids(self) -> list[str]:
        """The ids of all the stored tensors."""
        return list(self._tensors)

    @property
    def home(self) -> Location:
        """The folder of the items that aren't moved out."""
        return self.location.parent / names.home_name(self.save_id)

    def places_of(self, name: str) -> tuple[Location, Location]:
        """Returns where an item, or a file in one, lies at home and when it is moved out."""
        return places_of(self.location.parent, self.save_id, name, is_hosted=self.is_hosted)

    def without_items(self, lost: Collection[str], labels: Collection[str]) -> Manifest:
        """Leaves out these items and their files, whose tensors then come from any twins."""
        files = {label: file for label, file in self.files.items() if label not in labels}
        moves = {a: (b, shift) for a, b, shift in self._twins if a in labels and b in files}

        def moved(label: str, start: int, *box: Any) -> list[Any]:
            twin, shift = moves.get(label, (label, 0))
            return [twin, start + shift, *box]

        tensors = dict(self._tensors)
        for key in self.tensor_ids if moves else ():
            if self.tensor(key) and "extents" in (entry := tensors[key]):
                tensors[key] = entry | {"extents": [moved(*extent) for extent in entry["extents"]]}
        items = [item for item in self.items if item not in lost]
        return replace(self, files=files, items=items, _tensors=tensors, _checked_tensors={})

    def item_fields(self) -> dict[str, Any]:
        """Returns the fields that `without_items` may have changed, other than `files`."""
        return {"items": self.items, "tensors": self._tensors}

    def holds_tensors_in(self, labels: Collection[str]) -> bool:
        """Whether a restore of all its parts would read one of these files, listed or not."""
        extents = (e for entry in self._tensors.values() for e in entry.get("extents", ()))
        return any(extent[0] in labels for extent in extents)

    def labels_with_tensors(self) -> set[str]:
        """Returns the labels of the files that a restore of all its parts reads."""
        return {piece.file for tensor in self.all_tensors() for piece in tensor.pieces}

    def damaged(self, reason: str) -> DamagedError:
        """Returns the error which says that this manifest is damaged, and why."""
        return _damaged(self.location, reason)

    def mismatch(self, reason: str) -> MismatchError:
        """Returns the error which says that this checkpoint doesn't fit the live state, and why."""
        return MismatchError(
            f"{self.location.parent} doesn't fit this state: {reason}. Use a new directory, and "
            "warm-start it to keep the weights that fit."
        )

    def tensor(self, tensor_id: Any) -> StoredTensor:
        """Returns a tensor's checked entry. A buffer that differed by rank is the lowest rank's."""
        try:
            if checked := self._checked_tensors.get(tensor_id):
                return checked
            entry = self._tensors[tensor_id]
            shape = _shape(entry["shape"])
            _check(entry["dtype"] in DTYPES)
            if "layout" in entry:
                pieces = self._layout(_count(entry["layout"]), shape)
            elif "extents" in entry:
                pieces = [self._extent(entry["dtype"], *extent) for extent in entry["extents"]]
                _check_grid(pieces, shape)
            else:
                _check(not self.files[entry["file"]].is_attached)
                pieces = [Piece(entry["file"], (0,) * len(shape), shape)]
            checked = StoredTensor(tensor_id.split("/", 1)[1], entry["dtype"], shape, pieces)
            return self._checked_tensors.setdefault(tensor_id, checked)
        except MALFORMED:
            raise self.damaged(f"its entry for {tensor_id!r:.200} is malformed") from None

    def copies(self, tensor_id: str) -> dict[int, str]:
        """Returns each rank's file for a buffer that differed by rank. Any other has none."""
        try:
            if not self._copies or "copies" not in self._tensors[tensor_id]:
                return {}
            index = _count(self._tensors[tensor_id]["copies"])
            if index not in self._checked_copies:
                labels = self._copies[index]
                _check(type(labels) is list and self.files.keys() >= set(labels))
                self._checked_copies[index] = {
                    names.group_and_rank(label, self.world_size)[1]: label for label in labels
                }
            return self._checked_copies[index]
        except (*MALFORMED, ZeroDivisionError):
            raise self.damaged(f"its entry for {tensor_id!r:.200} is malformed") from None

    def tensor_of_rank(self, tensor_id: Any, rank: int) -> StoredTensor:
        """Returns a tensor's entry, with this rank's values of a buffer that differed by rank."""
        stored = self.tensor(tensor_id)
        if label := self.copies(tensor_id).get(rank):
            return stored._replace(pieces=[Piece(label, (0,) * len(stored.shape), stored.shape)])
        return stored

    def all_tensors(self) -> Iterator[StoredTensor]:
        """Yields every tensor's entry, and also each rank's of a buffer that differed by rank."""
        for tensor_id in self._tensors:
            yield self.tensor(tensor_id)
            yield from (self.tensor_of_rank(tensor_id, rank) for rank in self.copies(tensor_id))

    def _extent(self, dtype: str, label: str, start: int, *box: Any) -> Piece:
        offsets, shape, *strided = map(_shape, box)
        _check(len(strided) <= 1)
        strides = strided[0] if strided else None
        span = math.prod(shape)
        if strides is not None:
            _check(span <= self.files[label].size)
            span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        _check(_count(start) + span * item_size(dtype) <= self.files[label].size)
        return Piece(label, offsets, shape, start, strides)

    def _layout(self, index: int, shape: Shape) -> list[Piece]:
        if (index, shape) not in self._checked_layouts:
            pieces = [
                Piece(file, _shape(offsets), _shape(sizes))
                for file, offsets, sizes in self._layouts[index]
            ]
            labels = {piece.file for piece in pieces}
            _check(len(labels) == len(pieces) and labels <= self.files.keys())
            _check_grid(pieces, shape)
            self._checked_layouts[index, shape] = pieces
        return self._checked_layouts[index, shape]


MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""What picking apart JSON of the wrong form can raise."""


def places_of(
    folder: Location, save_id: str, name: str, *, is_hosted: bool
) -> tuple[Location, Location]:
    """As `Manifest.places_of`, for a save in `folder` that may have no manifest yet."""
    base = names.above_shelf(folder.parent) if is_hosted else folder
    return folder / names.home_name(save_id) / name, base / name


def read(folder: Location) -> Manifest:
    """Reads and decodes a folder's manifest. Raises FileNotFoundError where there is none."""
    location = folder / names.MANIFEST
    try:
        data = location.read(MAX_BYTES)
    except NotADirectoryError as error:
        raise FileNotFoundError(*error.args) from None
    except OSError as error:
        if is_too_large(error):
            raise _damaged(location, f"it is above the limit of {MAX_BYTES:,} bytes") from None
        raise
    return decode(data, location)


def amend_values(folder: Location, change: Callable[[dict[str, Any]], None]) -> None:
    """Rewrites a manifest after `change` has edited its parts' trees in place.

    Nobody else may be using the checkpoint.
    """
    file = folder / names.MANIFEST
    fields = unseal(file.read(MAX_BYTES))
    change(fields["parts"])
    file.write(seal(fields))


def decode(data: bytes, location: Location) -> Manifest:
    """Checks and parses a manifest, which was read from `location`.

    Raises DamagedError if it is damaged or malformed, and MilepostError if its version is newer.
    """
    if not is_sealed(data):
        raise _damaged(location, "it doesn't match its checksum")
    try:
        with memory.gc_paused():
            fields = json.loads(data)
        version = _count(fields["format_version"])
        if version > FORMAT_VERSION:
            raise MilepostError(
                f"{location} has format version {version}, and this Milepost reads up to "
                f"{FORMAT_VERSION}. Upgrade Milepost to open it."
            )
        _check(version > 0 and names.SAVE_ID.fullmatch(fields["save_id"]))
        _check(isinstance(fields["tensors"], dict) and isinstance(fields["layouts"], list))
        _check(all(type(trees) is list and trees for trees in fields["parts"].values()))
        _check(math.isfinite(fields["time"]))
        files = {label: _file(entry, location) for label, entry in fields["files"].items()}
        # Otherwise a writer would take the checkpoint's own files for litter.
        own = ((label, file) for label, file in files.items() if not file.is_attached)
        _check(all(file.name == names.tensor_file(k, fields["save_id"]) for k, file in own))
        steady = [label for label, file in files.items() if file.sharing]
        _check(
            all(fields["world_size"] and label.rpartition(".")[2].isdecimal() for label in steady)
        )
        for name, by_rank in fields.get("notes", {}).items():
            pairs = zip(fields["parts"][name], by_rank, strict=True)
            fields["parts"][name] = [notes.attach(*pair) for pair in pairs]
        manifest = Manifest(
            location=location,
            save_id=fields["save_id"],
            step=_count(fields["step"]),
            time=fields["time"],
            world_size=_count(fields["world_size"]),
            scores=decode_scores(fields["scores"]),
            files=files,
            parts=fields["parts"],
            size=len(data),
            _tensors=fields["tensors"],
            _layouts=fields["layouts"],
            _copies=fields.get("copies", []),
            dropped=list(map(str, fields.get("dropped", []))),
            items=list(map(_relative_path, fields.get("items", ()))),
            is_hosted=fields.get("hosted") is True,
            _twins=[(str(a), str(b), operator.index(n)) for a, b, n in fields.get("twins", ())],
        )
        for label, file in files.items():
            if file.is_attached:
                _check(any(f"{file.name}/".startswith(f"{item}/") for item in manifest.items))
                files[label] = file._replace(places=manifest.places_of(_relative_path(file.name)))
        return manifest
    except RecursionError:
        raise _damaged(location, f"it nests deeper than {MAX_NESTING} levels") from None
    except MALFORMED:
        raise _damaged(location, "a field is missing, of the wrong type or out of range") from None


_required_of_file = operator.itemgetter(*(k for k in File._fields if k not in File._field_defaults))


def _file(entry: Any, location: Location) -> File:
    sharing = None
    if "sharing" in entry:
        sharing = Sharing(*(entry["sharing"][name] for name in Sharing._fields))
        _check(list(map(type, sharing)) == [str, str, str, int])
    file = File._make((*_required_of_file(entry), sharing, _count(entry.get("non_finite", 0)), ()))
    _check(_count(file.header_size) <= min(_count(file.size), MAX_HEADER_BYTES))
    if file.is_attached:
        _check(not sharing and type(file.header_checksum) is str)
    elif not _FILE_NAME.fullmatch(file.name):
        raise _damaged(location, f"{file.name!r:.200} isn't a tensor file in its own folder")
    _check(file.header_size not in range(1, 9))
    _check(0 < _count(file.chunk_size) <= MAX_CHUNK_BYTES and file.chunk_size % ALIGNMENT == 0)
    _check(type(file.checksums) is list and len(file.checksums) == -(-file.size // file.chunk_size))
    return file


def _relative_path(path: str) -> str:
    _check(names.is_item_name(path))
    return path


def _check_grid(pieces: list[Piece], shape: Shape) -> None:
    """The pieces must tile the tensor, so that each element is read exactly once."""
    _check(all(len(piece.offsets) == len(piece.shape) == len(shape) for piece in pieces))
    cells = 1
    for axis, size in enumerate(shape):
        spans = sorted({(piece.offsets[axis], piece.shape[axis]) for piece in pieces})
        end = 0
        for start, length in spans:
            _check(start == end and length > 0)
            end += length
        _check(end == size)
        cells *= len(spans)
    _check(cells == len(pieces) == len({piece.offsets for piece in pieces}))


def _shape(value: Any) -> Shape:
    _check(type(value) is list and len(value) <= MAX_DIMENSIONS)
    _check(math.prod([_count(size) or 1 for size in value]) < 1 << 56)
    return tuple(value)


def _count(value: Any) -> int:
    _check(type(value) is int and 0 <= value < 1 << 63)
    return int(value)


def _check(condition: object) -> None:
    if not condition:
        raise ValueError


def _damaged(location: Location, reason: str) -> DamagedError:
    return DamagedError(f"{location} is damaged: {reason}.")
