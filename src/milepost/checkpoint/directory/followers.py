"""Followers that want every checkpoint register, so that retention waits for them."""

from milepost.checkpoint.format import names
from milepost.storage import Location


def _folder(root: Location) -> Location:
    return root / names.STORE / "followers"


def register(root: Location, name: str, first_step: int = 0) -> None:
    """A registration outlives its process: a restarted follower finds its backlog waiting."""
    names.check_follower_name(name)
    _folder(root).make_folder()
    (_folder(root) / f"{name}.json").write_record({"first_step": first_step})


def registered(root: Location) -> dict[str, int]:
    """Each follower's first step."""
    followers = {}
    for name in _folder(root).names():
        record = (_folder(root) / name).read_record() if name.endswith(".json") else None
        if record and isinstance(record.get("first_step"), int):
            followers[name.removesuffix(".json")] = record["first_step"]
    return followers
