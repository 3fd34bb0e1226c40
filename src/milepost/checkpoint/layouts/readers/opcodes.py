"""Follows a pickle's opcodes, and records the calls that they ask for without making any.

Python's own unpickler can't be made safe with `find_class` alone. It allocates whatever a length
or an index asks for, and it hashes keys, which overflows the C stack for a deeply nested tuple.
Here each opcode takes constant time. `pickles` turns the records into values.
"""

from __future__ import annotations

import functools
import io
import pickletools
import re
from dataclasses import dataclass, field
from typing import Any

from milepost.checkpoint.layouts.readers import limits
from milepost.checkpoint.layouts.readers.file_contents import check

_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_ARGUMENTS = {op.code.encode("latin1"): op.arg.n if op.arg else 0 for op in pickletools.opcodes}
"""The size of each opcode's argument, or one of pickletools' negative marks."""
_RUN = 32
_SCANNED_BYTES = 16 << 10
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "INT", "LONG", "LONG1", "FLOAT", "BINFLOAT", "STRING"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(eq=False, slots=True)
class Global:
    """A class or a function that a pickle names."""

    name: str


@dataclass(eq=False, slots=True)
class Call:
    """A call that a pickle asks for, and whatever it then does with the result."""

    name: str
    arguments: tuple[Any, ...]
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)
    state: Any = None


@dataclass(eq=False, slots=True)
class Key:
    """Stands in a recorded dict for any key but a short string, so that it isn't hashed yet."""

    value: Any


REFERENCE = "a persistent id"
"""The name of a `Call` that stands for data outside the pickle, such as a tensor's storage."""


def name_of(recorded: Any) -> str:
    """The name of a recorded class or function, or of the one that made an object; or empty."""
    return recorded.name if isinstance(recorded, Call | Global) else ""


def record(
    file: Any,
    budget: limits.Budget,
    references: list[Any] | None = None,
    most_opcodes: int = limits.VALUES,
) -> Any:
    """Reads the next pickle in a file, and adds its persistent ids to `references`.

    Raises LimitError, or a ValueError or the like where there is no pickle.
    """
    start = file.tell()
    size = _measure(file, most_opcodes)
    file.seek(start)
    budget.allow_for(size)
    return _Machine([] if references is None else references).run(io.BytesIO(file.read(size)))


def _measure(file: Any, most_opcodes: int) -> int:
    """The size of the next pickle. A regular expression finds it, since that is 20 times faster."""
    start, count, short_opcodes = file.tell(), 0, _short_opcodes()
    while True:
        data, at = file.read(_SCANNED_BYTES), 0
        while run := short_opcodes.match(data, at):
            count += min(_RUN, run.end() - at)
            at = run.end()
        limits.at_most(count, most_opcodes, "opcodes in a pickle")
        code = data[at : at + 1]
        if at and code != b"." and len(data) - at < 4 * limits.NAME_LENGTH:
            end = at  # The next opcode may only be cut off by the end of `data`.
        elif code == b".":
            end = at + 1
        else:
            end, count = at + _long_opcode_size(data[at : at + 2 * limits.NAME_LENGTH]), count + 1
        size: int = file.seek(end - len(data), io.SEEK_CUR) - start
        limits.at_most(size, limits.PICKLE_BYTES, "bytes in a pickle")
        if code == b".":
            return size


def _long_opcode_size(data: bytes) -> int:
    kind = _ARGUMENTS[data[:1]]
    if kind == pickletools.UP_TO_NEWLINE:
        limits.at_most(len(data), limits.NAME_LENGTH, "characters in a name")
    width = _LENGTH_WIDTHS[kind]
    length = int.from_bytes(data[1 : 1 + width], "little")
    limits.at_most(length, limits.PICKLE_BYTES, "bytes in a pickle")
    if data[:1] == b"\x8b":  # LONG4
        limits.at_most(8 * length, limits.INTEGER_BITS, "bits in an integer")
    return 1 + width + length


@functools.cache
def _short_opcodes() -> re.Pattern[bytes]:
    """Matches up to `_RUN` opcodes. It stops before STOP, and before an argument of 256 bytes."""

    def any_of(kind: int) -> bytes:
        codes = [code for code, size in _ARGUMENTS.items() if size == kind and code not in b".ci"]
        return b"[%b]" % re.escape(b"".join(codes))

    line = rb"[^\n]{0,%d}\n" % limits.NAME_LENGTH
    choices = [any_of(size) + b"." * size for size in (0, 1, 4, 2, 8)]
    for kind, width in _LENGTH_WIDTHS.items():
        lengths = (re.escape(n.to_bytes(width, "little")) + b".{%d}" % n for n in range(256))
        choices.append(any_of(kind) + b"(?:%b)" % b"|".join(lengths))
    choices += [any_of(pickletools.UP_TO_NEWLINE) + line, b"[ci]" + line * 2]  # GLOBAL and INST
    return re.compile(b"(?:%b){1,%d}" % (b"|".join(choices), _RUN), re.DOTALL)


class _Machine:
    """The stack machine that `pickletools` documents."""

    def __init__(self, references: list[Any]) -> None:
        self._references = references
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._last_tuple: tuple[Any, ...] = ()
        self._height = 0

    def run(self, file: Any) -> Any:
        """Runs one pickle, and returns the record of its value."""
        memo: dict[int, Any] = {}
        argument: Any
        for opcode, argument, _ in pickletools.genops(file):
            name = opcode.name
            if name in _LITERALS:
                self._stack.append(argument)
            elif name in {"BINGET", "LONG_BINGET", "GET"}:
                self._stack.append(memo[argument])
            elif name in {"MEMOIZE", "BINPUT", "LONG_BINPUT", "PUT"}:
                check(argument is None or 0 <= argument < 1 << 32)
                memo[len(memo) if argument is None else argument] = self._stack[-1]
            elif name in _CONSTANTS:
                self._stack.append(_CONSTANTS[name])
            elif name == "MARK":
                self._below_marks.append(self._stack)
                self._stack = []
                limits.at_most(len(self._below_marks), limits.DEPTH, "levels of nesting")
            elif name not in {"PROTO", "FRAME", "STOP", "READONLY_BUFFER"}:
                operands = self._pop_operands(opcode)
                self._stack += self._results(name, argument, operands)
        return self._stack.pop()

    def _pop_operands(self, opcode: pickletools.OpcodeInfo) -> list[Any]:
        operands, count = [], len(opcode.stack_before)
        if count > 1 and opcode.stack_before[-2] is pickletools.markobject:
            operands, count, self._stack = self._stack, count - 2, self._below_marks.pop()
        for _ in range(count):
            operands.insert(0, self._stack.pop())
        return operands

    def _results(self, name: str, argument: Any, operands: list[Any]) -> list[Any]:
        """What an opcode leaves on the stack in place of its operands."""
        match name, operands:
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
                return [self._tuple(operands)]
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX", [function, tuple(arguments), *keywords]:
                return [_call(function, (arguments, *keywords) if keywords else arguments)]
            case "EMPTY_DICT" | "DICT", _:
                return [_with_items({}, operands)]
            case "SETITEM" | "SETITEMS", [target, *flat]:
                _with_items(target if type(target) is dict else target.items, flat)
                return [target]
            case "BUILD", [Call() as target, state]:
                target.state = state
                return [target]
            case "EMPTY_LIST" | "LIST", _:
                return [operands]
            case "APPEND" | "APPENDS" | "ADDITEMS", [target, *elements]:
                (target if type(target) is list else target.elements).extend(elements)
                return [target]
            case "BINPERSID", [["module", kind, *_]]:  # torch's older layout names a class so.
                return [kind]
            case "BINPERSID", [identifier]:
                self._references.append(identifier)
                return [Call(REFERENCE, (identifier,))]
            case "EMPTY_SET" | "FROZENSET", _:
                kind = name.removeprefix("EMPTY_").lower()
                return [Call(f"builtins.{kind}", (), elements=operands)]
            case "GLOBAL", _:
                return [_global(*argument.split(" ", 1))]
            case "STACK_GLOBAL", [str(module), str(attribute)]:
                return [_global(module, attribute)]
            case "OBJ", [function, *rest]:
                return [_call(function, tuple(rest))]
            case "SHORT_BINSTRING" | "BINSTRING", _:
                return [_text_or_bytes(argument.encode("latin1"))]
            case "LONG4", _:
                return [argument]
            case "DUP", _:
                return operands * 2
            case "POP" | "POP_MARK", _:
                return []
        raise ValueError(name)

    def _tuple(self, items: list[Any]) -> tuple[Any, ...]:
        """Refuses a tower of tuples as it is built. Other nesting shows when it is interpreted."""
        self._height = self._height + 1 if items and items[0] is self._last_tuple else 0
        limits.at_most(self._height, limits.DEPTH, "levels of nesting")
        self._last_tuple = tuple(items)
        return self._last_tuple


def _global(module: str, attribute: str) -> Global:
    limits.at_most(len(module) + len(attribute), limits.NAME_LENGTH, "characters in a name")
    module = module.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
    return Global(f"{module}.{attribute}")


def _call(function: Any, arguments: tuple[Any, ...]) -> Call:
    # What a call's result makes when it is called in turn is unknown, so only the name is kept.
    return Call(function.name, arguments if type(function) is Global else ())


def _with_items(mapping: dict[Any, Any], flat: list[Any]) -> dict[Any, Any]:
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        mapping[key if type(key) is str and len(key) <= limits.NAME_LENGTH else Key(key)] = value
    return mapping


def _text_or_bytes(data: bytes) -> str | bytes:
    """Python 2 has one type for both, and keeps NumPy's data in it too."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
