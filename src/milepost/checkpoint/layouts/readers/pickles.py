"""Turns what `opcodes` has recorded of a pickle into plain data.

Only the calls of a fixed list of names become values, and those are made here: nothing that a
pickle names is imported or run.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from milepost.checkpoint.format.manifest import MALFORMED
from milepost.checkpoint.layouts.readers import limits
from milepost.checkpoint.layouts.readers.file_contents import Attributes, LeftOut, check, shape_from
from milepost.checkpoint.layouts.readers.opcodes import Call, Key, name_of
from milepost.checkpoint.state import tags, values
from milepost.tensors import private

_DEEPEST_IN_OBJECTS = 4
"""An object that holds objects which hold objects is a program's insides, and no longer data."""
_CHEAP = 16
"""What has no more values than this is made again, which takes less memory than remembering it."""
_BYTES_PER_VALUE = 64
"""A long string counts as several values."""


class Interpreter:
    """Turns records, or JSON, into plain data. A subclass adds to the names that it knows.

    A record that is referred to twice may give one object, so copy a result before changing it.
    """

    def __init__(self, budget: limits.Budget) -> None:
        self._budget = budget
        self._within: list[int] = []
        self._objects = 0
        self._made: dict[tuple[int, int, int], tuple[Any, Any, int]] = {}
        """Each record with its value and its cost, so that a repetition is counted at once."""
        self._measured: set[int] = set()

    def value(self, recorded: Any) -> Any:
        """The plain data for a record, with a `LeftOut` for what only its own code could make.

        Raises LimitError, or a ValueError or the like for a malformed record.
        """
        if type(recorded) in (str, bytes, bytearray):
            self._budget.spend(1 + len(recorded) // _BYTES_PER_VALUE)
            return recorded
        self._budget.spend(1)
        if recorded is None or type(recorded) in (bool, int, float):
            return recorded
        if id(recorded) in self._within:
            return LeftOut("a value that nests in itself")
        if len(self._within) > limits.KEPT_DEPTH:
            self._check_depth(recorded)
            return LeftOut("a value that nests too deeply")
        place = id(recorded), len(self._within), self._objects
        if place in self._made:
            _, made, cost = self._made[place]
            self._budget.spend(cost)
            return made
        before = self._budget.spent
        self._within.append(id(recorded))
        made = self._compound(recorded)
        self._within.pop()
        if (cost := self._budget.spent - before) > _CHEAP:
            self._made[place] = recorded, made, cost
        return made

    def _check_depth(self, recorded: Any) -> None:
        level, depth = [recorded], len(self._within)
        while level:
            depth += 1
            limits.at_most(depth, limits.DEPTH, "levels of nesting")
            nested = {id(item): item for item in level if type(item) in (list, tuple, dict)}
            new = [item for key, item in nested.items() if key not in self._measured]
            self._measured.update(nested)
            level = [x for item in new for x in (item.values() if type(item) is dict else item)]

    def _compound(self, recorded: Any) -> Any:
        if type(recorded) is dict:
            return self._fill({}, recorded.items())
        if type(recorded) in (list, tuple):
            return type(recorded)(map(self.value, recorded))
        if isinstance(recorded, Call):
            return self._call(recorded)
        dtype = vars(torch).get(name_of(recorded).removeprefix("torch."))
        return dtype if isinstance(dtype, torch.dtype) else LeftOut(name_of(recorded))

    def _call(self, call: Call) -> Any:
        arguments = call.arguments
        if build := _STANDARD.get(call.name):
            arguments = self.value(arguments)
            try:
                return build(*arguments)
            except (*MALFORMED, RuntimeError):
                return LeftOut(call.name)
        match call.name:
            case "collections.OrderedDict":
                mapping = self._fill(OrderedDict(), [*(arguments or [()])[0], *call.items.items()])
                if isinstance(call.state, dict) and "_metadata" in call.state:
                    private.set_metadata(mapping, self.value(call.state["_metadata"]))
                self._pass_over(call.state, call.name)
                return mapping
            case "collections.Counter":
                return self._fill(Counter(), (arguments or [{}])[0].items())
            case "collections.defaultdict":
                return self._fill({}, call.items.items())
            case "collections.deque":  # Python 2 gives the elements as an argument.
                elements = [*self.value((arguments or [()])[0]), *self.value(call.elements)]
                return deque(elements, *arguments[1:])
            case "builtins.set" | "builtins.frozenset":
                members = list(map(self.value, arguments[0] if arguments else call.elements))
                if not all(map(_is_key, members)):
                    return LeftOut("a set of objects")
                _check_hashes(members)
                return set(members) if call.name == "builtins.set" else frozenset(members)
            case "numpy.core.multiarray._reconstruct":
                return self._array(*call.state[1:])
            case "numpy.core.numeric._frombuffer" if len(arguments) == 4:  # In protocol 5.
                return self._array(arguments[2], arguments[1], arguments[3] == "F", arguments[0])
            case "numpy.core.multiarray.scalar":
                array = self._array((), arguments[0], False, arguments[1])
                return array if isinstance(array, LeftOut) else array[()]
        if call.name.startswith("omegaconf.") and isinstance(call.state, dict):
            return self.value(call.state.get("_content", call.state.get("_val")))
        return self._object(call)

    def _object(self, call: Call) -> Any:
        """An unknown object's items, elements or attributes, if it seems to be made of those."""
        state = call.state if isinstance(call.state, dict) else {}
        is_module = "_parameters" in state and "_modules" in state
        has_data = call.items or call.elements or state
        if is_module or not has_data or self._objects >= _DEEPEST_IN_OBJECTS:
            return LeftOut(call.name)
        self._objects += 1
        if call.elements:
            made = self.value(call.elements)
        else:
            made = self._fill(Attributes(), (call.items or state).items())
            made.name = call.name
        if call.elements or call.items:
            self._pass_over(state, call.name)
        self._objects -= 1
        return made

    def _pass_over(self, attributes: Any, owner: str) -> None:
        """Lets a subclass report the attributes of a container or a tensor, which are dropped."""

    def _fill(self, mapping: Any, items: Iterable[Any]) -> Any:
        pairs: list[tuple[Any, Any]] = []
        for held, item in items:
            recorded = held.value if type(held) is Key else held
            if _is_key(key := self.value(recorded)):
                before = self._budget.spent
                pairs.append((key, self.value(item)))
                # A key is repeated in the path of everything below it.
                self._budget.spend(len(str(key)) // 256 * (self._budget.spent - before))
            else:
                pairs.append((f"<key {len(pairs)}>", LeftOut(name_of(recorded) or "an odd key")))
        _check_hashes([key for key, _ in pairs])
        for key, item in pairs:
            mapping[key] = item
        return mapping

    def _array(self, shape: Any, kind: Any, is_fortran: Any, data: Any) -> Any:
        order, code = kind.state[1], kind.arguments[0]
        try:
            check(type(order) is type(code) is str and len(order) + len(code) < 20)
            dtype = tags.numpy_dtype(order + code)
            check(dtype.kind in "biufcSU" and dtype.itemsize)
        except (ValueError, TypeError):
            return LeftOut("numpy.ndarray")
        data = self.value(data)
        flat = np.frombuffer(data.encode() if type(data) is str else data, dtype)
        if dtype.kind == "U":  # NumPy makes a broken string of what isn't a code point.
            check((flat.view(f"{dtype.byteorder}u4") <= 0x10FFFF).all())
        return flat.reshape(shape_from(shape), order="F" if is_fortran else "C").copy()


def _check_hashes(keys: list[Any]) -> None:
    if len(keys) > limits.EQUAL_HASHES:
        most = max(Counter(map(hash, keys)).values())
        limits.at_most(most, limits.EQUAL_HASHES, "keys with one hash")


def _is_key(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_key, value))
    return type(value) in values.ENCODERS and type(value) is not bytearray


def _latin_bytes(text: str = "", encoding: str = "latin1") -> bytes:
    check(encoding == "latin1")
    return text.encode("latin1")


_STANDARD: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _latin_bytes,
    "builtins.bytes": _latin_bytes,
    "builtins.complex": complex,
    "builtins.range": range,
    "builtins.xrange": range,
    "pathlib.PosixPath": Path,
    "pathlib._local.PosixPath": Path,
    "torch.Size": lambda sizes: torch.Size(shape_from(sizes)),
    "torch.device": torch.device,
    "torch.torch_version.TorchVersion": str.__str__,
}
