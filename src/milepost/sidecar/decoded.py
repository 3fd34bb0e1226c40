"""A decoder's per-example outputs, as JSON Lines."""

import json
import math
from collections.abc import Mapping
from typing import Any

from milepost.errors import UsageError
from milepost.experiment.output import Output


def to_lines(task: str | None, output: Output) -> list[bytes]:
    columns = {name: _to_json_value(name, column) for name, column in output.per_example.items()}
    lengths = {name: len(c) if isinstance(c, list) else None for name, c in columns.items()}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        raise UsageError(
            "Each of decode's per_example columns needs one value for each example, but their "
            f"lengths are {lengths}."
        )
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    texts = [json.dumps(({"task": task} if task else {}) | row, ensure_ascii=False) for row in rows]
    # Escape the Unicode line separators, at which readers such as `str.splitlines` would split.
    breaks = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
    return [text.translate(breaks).encode(errors="backslashreplace") + b"\n" for text in texts]


def _to_json_value(name: str, value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(name, item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(f"decode's {name} holds a {type(value).__name__}, which JSON can't.")
