"""The names in a checkpoint directory. Whatever doesn't match them is a stranger's, and is left."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from milepost.errors import require

MANIFEST = "manifest.json"
STORE = ".milepost"
"""The folder of the writer's lock and status, and of the followers' registrations."""

DAMAGED_PREFIX = "damaged-"
SAVE_ID = re.compile(r"[0-9a-f]{16}")

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_FOLDER = re.compile(r"ckpt-([0-9]{8}|[1-9][0-9]{8,18})")
_TENSORS = re.compile(rf".+\.({SAVE_ID.pattern})\.[0-9]+\.safetensors")
_NOTE = re.compile(rf"(unfinished|lease|scores|done)\.({SAVE_ID.pattern})(?:\.(.+))?\.json")
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


class Member(NamedTuple):
    """A file that belongs to one save."""

    name: str
    kind: str
    save_id: str
    owner: str
    """The follower, or the lease's token."""


def new_id() -> str:
    return os.urandom(8).hex()


def folder_name(step: int) -> str:
    return f"ckpt-{step:08d}"


def step_of(name: str) -> int | None:
    match = _FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def steps_in(names: Iterable[str]) -> list[int]:
    return sorted(step for step in map(step_of, names) if step is not None)


def escape(part: str) -> str:
    """A part's name as it stands in file names and tensor ids."""
    return _UNSAFE.sub(
        lambda match: "".join(f"+{byte:02x}" for byte in match[0].encode(errors="surrogatepass")),
        part,
    )


def is_ranks_own(tensor_id: str) -> bool:
    return "@" in tensor_id.partition("/")[0]


def part_of_tensor(tensor_id: str) -> str:
    """The escaped name of the part in whose files a tensor lies."""
    return tensor_id.partition("/")[0].partition("@")[0]


def label(part: str, group: int, rank: int, world_size: int) -> str:
    """Names the file in which a rank writes one group of a part's tensors."""
    return f"{part}.{rank + world_size * group}"


def part_of(label: str) -> str:
    return label.rpartition(".")[0]


def group_and_rank(label: str, world_size: int) -> tuple[int, int]:
    return divmod(int(label.rpartition(".")[2]), world_size)


def tensor_file(label: str, save_id: str) -> str:
    """The file for a label such as `model.0`."""
    part, _, number = label.rpartition(".")
    return f"{part}.{save_id}.{number}.safetensors"


def note_file(kind: str, save_id: str, owner: str = "") -> str:
    return f"{kind}.{save_id}.{owner}.json" if owner else f"{kind}.{save_id}.json"


def members(names: Iterable[str]) -> list[Member]:
    found = []
    for name in names:
        if match := _TENSORS.fullmatch(name):
            found.append(Member(name, "tensors", match[1], ""))
        elif match := _NOTE.fullmatch(name):
            found.append(Member(name, match[1], match[2], match[3] or ""))
    return found


def check_follower_name(name: str) -> None:
    require(
        isinstance(name, str) and _NAME.fullmatch(name),
        f"{name!r} can't be a follower's name. Use up to 100 letters, digits, '_', '-' and '.'.",
    )
