"""The names of the folders and files in a directory of checkpoints, and of the tensors in them.

Every file of a save, but for the manifest, has that save's random id in its name, since a step can
be saved twice. Whatever doesn't match these names is someone else's, and is left alone.
"""

import functools
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from milepost.errors import require
from milepost.storage import Location

MANIFEST = "manifest.json"
STORE = ".milepost"
"""The folder of the writer's lock and status, and of the followers' registrations."""
HOSTED = "hosted"
"""A file in the `STORE`, which says that the checkpoints' folders lie there too."""
ATTACHED_PART = "+attached"
"""Stands in the label of an attached file that isn't one part's alone."""

DAMAGED_PREFIX = "damaged-"
SAVE_ID = re.compile(r"[0-9a-f]{16}")

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_FOLDER = re.compile(r"ckpt-([0-9]{8}|[1-9][0-9]{8,18})")
_TENSORS = re.compile(rf".+\.({SAVE_ID.pattern})\.[0-9]+\.safetensors")
_HOME = re.compile(rf"attached\.({SAVE_ID.pattern})")
_NOTE = re.compile(rf"(unfinished|lease|scores|done)\.({SAVE_ID.pattern})(?:\.(.+))?\.json")
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


class Member(NamedTuple):
    """A file in a checkpoint's folder that belongs to one save."""

    name: str
    kind: str
    """It is "tensors", "attached" for the home of other tools' files, or a `note_file`'s kind."""
    save_id: str
    owner: str
    """The follower, or the lease's token."""


def new_id() -> str:
    """Returns a random id, as for a save. It draws from no generator that the training uses."""
    return os.urandom(8).hex()


def store_of(root: Location) -> Location:
    """Returns the `STORE` of a directory of checkpoints, which may be that directory itself."""
    return root if root.name == STORE else root / STORE


def shelf_of(directory: Location) -> Location:
    """Returns where a directory's checkpoints lie: in its `STORE`, if it is a host's."""
    return directory / STORE if (directory / STORE / HOSTED).exists() else directory


def above_shelf(root: Location) -> Location:
    """Undoes `shelf_of`."""
    return root.parent if root.name == STORE else root


def home_name(save_id: str) -> str:
    """Returns the name of the folder in which a save's attached files are written."""
    return f"attached.{save_id}"


def is_item_name(path: str) -> bool:
    """Whether this can be attached. A writer moves and deletes it, so it must stay in its place."""
    parts = path.split("/")
    is_ours = parts[0] in (STORE, MANIFEST) or step_of(parts[0]) is not None
    return not (is_ours or "\0" in path or {"", ".", ".."}.intersection(parts))


def is_home(name: str) -> bool:
    """Whether `home_name` gives such a name."""
    return bool(_HOME.fullmatch(name))


def folder_name(step: int) -> str:
    """Returns the name of a step's folder, such as `ckpt-00000500`."""
    return f"ckpt-{step:08d}"


def step_of(name: str) -> int | None:
    """Returns the step in a folder's name, or None where that isn't a checkpoint's name."""
    match = _FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def steps_in(names: Iterable[str]) -> list[int]:
    """Returns the steps of the checkpoints' folders in a listing, in order."""
    return sorted(step for step in map(step_of, names) if step is not None)


IMPLICIT, RECORD = HIDDEN_PARTS = ".implicit", ".record"
"""The parts that Milepost adds to a state, and that a checkpoint doesn't list."""


@functools.lru_cache(maxsize=1024)
def escape(part: str) -> str:
    """Returns a part's name as it stands in file names and tensor ids."""
    return _UNSAFE.sub(
        lambda match: "".join(f"+{byte:02x}" for byte in match[0].encode(errors="surrogatepass")),
        part,
    )


def is_ranks_own(tensor_id: str) -> bool:
    """Whether the id is that of a tensor which only one rank, or one mesh, has saved."""
    return "@" in tensor_id.partition("/")[0]


def part_of_tensor(tensor_id: str) -> str:
    """Returns the escaped name of the part in whose files a tensor lies."""
    return tensor_id.partition("/")[0].partition("@")[0]


def label(part: str, group: int, rank: int, world_size: int) -> str:
    """Returns the label of the file in which a rank writes one group of a part's tensors."""
    return f"{part}.{rank + world_size * group}"


def part_of(label: str) -> str:
    """Returns the escaped name of the part in a file's label."""
    return label.rpartition(".")[0]


def group_and_rank(label: str, world_size: int) -> tuple[int, int]:
    """Returns the group and the rank from which `label` has made this label."""
    return divmod(int(label.rpartition(".")[2]), world_size)


def tensor_file(label: str, save_id: str) -> str:
    """Returns the name of the file that has a label such as `model.0` in this save."""
    part, _, number = label.rpartition(".")
    return f"{part}.{save_id}.{number}.safetensors"


def note_file(kind: str, save_id: str, owner: str = "") -> str:
    """Returns the name of one of the small JSON files that lie beside a save.

    `kind` is "unfinished", "lease", "scores" or "done", and `owner` is as in `Member`.
    """
    return f"{kind}.{save_id}.{owner}.json" if owner else f"{kind}.{save_id}.json"


def members(names: Iterable[str]) -> list[Member]:
    """Returns the files in a folder's listing that belong to a save. The manifest isn't one."""
    found = []
    for name in names:
        if match := _TENSORS.fullmatch(name):
            found.append(Member(name, "tensors", match[1], ""))
        elif match := _NOTE.fullmatch(name):
            found.append(Member(name, match[1], match[2], match[3] or ""))
        elif match := _HOME.fullmatch(name):
            found.append(Member(name, "attached", match[1], ""))
    return found


def check_follower_name(name: str) -> None:
    """Raises UsageError unless the name is fit to stand in a file's name."""
    require(
        isinstance(name, str) and _NAME.fullmatch(name),
        f"{name!r} can't be a follower's name. Use up to 100 letters, digits, '_', '-' and '.'.",
    )


def dotted(path: str, key: object) -> str:
    """Returns the dotted path of a key within `path`."""
    try:
        label = str(key)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        label = "…"
    return f"{path}.{label}" if path else label
