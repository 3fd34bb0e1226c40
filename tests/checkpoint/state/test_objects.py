"""Everyday objects restore into the live state, and load as plain data."""

import argparse
import collections
import datetime
import enum
import json
import random
import sys
import types
from dataclasses import dataclass, field
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import torch
from torch import nn

import milepost as mp
from tests.checkpoint import independent_reader
from tests.checkpoint.support import assert_same, copy_of, network, save


class Phase(enum.Enum):
    WARM, COOL = "warm", "cool"


class Access(enum.Flag):
    READ, WRITE = 1, 2


class Best(NamedTuple):
    step: int
    loss: float


@dataclass(frozen=True)
class Config:
    width: int = 1


@dataclass
class Progress:
    phase: Phase = Phase.WARM
    best: Best | None = None
    config: Config = Config()
    seen: torch.Tensor = field(default_factory=lambda: torch.zeros(2))


GENERATORS = {
    "torch": (torch.Generator, lambda g: torch.rand(3, generator=g).tolist()),
    "numpy": (np.random.default_rng, lambda g: g.random(3).tolist()),
    "philox": (lambda: np.random.Generator(np.random.Philox()), lambda g: g.random(3).tolist()),
    "bits": (np.random.SFC64, lambda g: g.random_raw(3).tolist()),
    "legacy": (np.random.RandomState, lambda g: g.randn(3).tolist()),
    "python": (random.Random, lambda g: [g.gauss(0, 1) for _ in range(3)]),
}


@pytest.mark.parametrize(("make", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_a_generator_goes_on_in_place_or_is_made_where_there_is_none(tmp_path, make, draw):
    saved, live, holder = make(), make(), {}
    draw(saved)
    save(tmp_path, {"own": saved, "held": {"g": saved}}).restore({"own": live, "held": holder})
    assert draw(live) == draw(holder["g"]) == draw(saved)


def test_values_of_the_standard_library_need_no_example(tmp_path):
    autumn = datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    values = {
        "moments": [datetime.datetime(2026, 1, 2, 3, 4, 5, 6), autumn, autumn.date()],
        "spans": [datetime.timedelta(days=400, microseconds=1), datetime.time(1, 2)],
        "options": argparse.Namespace(lr=0.1, inner=types.SimpleNamespace(depth=2)),
        "torch": torch.__version__,
    }
    checkpoint, restored = save(tmp_path, {"values": values}), {}
    checkpoint.restore({"values": restored})
    assert_same(restored, values)
    assert (restored["moments"][1].tzinfo, restored["moments"][1].fold) == (autumn.tzinfo, 1)
    loaded = checkpoint.load()["values"]
    assert json.loads(json.dumps(loaded)) == loaded
    assert loaded["options"] == {"lr": 0.1, "inner": {"depth": 2}}
    assert loaded["moments"][0] == "2026-01-02T03:04:05.000006"


def test_users_classes_come_back_wherever_the_live_state_shows_them(tmp_path):
    progress = Progress(Phase.COOL, Best(3, 0.5), Config(7), torch.ones(2))
    history = {Phase.COOL: [Best(1, 2.0)], "access": Access.READ | Access.WRITE}
    checkpoint = save(tmp_path, {"progress": progress, "history": history})
    live, log = Progress(), {"example": Best(0, 0.0), "access": Access.READ}
    seen = live.seen
    checkpoint.restore({"progress": live, "history": log})
    assert_same(vars(live), vars(progress))
    assert_same(log, history)
    assert live.seen is seen and Progress().config == Config(1)
    plain = {"phase": "cool", "best": (3, 0.5), "config": {"width": 7}, "seen": torch.ones(2)}
    assert_same(checkpoint.load()["progress"], plain)
    assert independent_reader.read(checkpoint.path)[2]["history"] == {
        "cool": [(1, 2.0)],
        "access": 3,
    }


def test_an_objects_state_dict_gets_its_own_classes_back(tmp_path):
    class Curriculum:
        phase = Phase.WARM

        def state_dict(self):
            return {"phase": self.phase}

        def load_state_dict(self, state):
            self.phase = state["phase"]

    saved, live = Curriculum(), Curriculum()
    saved.phase = Phase.COOL
    save(tmp_path, {"curriculum": saved}).restore({"curriculum": live})
    assert live.phase is Phase.COOL


def test_a_class_that_the_live_state_lacks_is_found_among_the_imported_ones(tmp_path):
    checkpoint, log = save(tmp_path, {"log": [Best(1, 2.0), Phase.COOL]}), []
    checkpoint.restore({"log": log})
    assert_same(log, [Best(1, 2.0), Phase.COOL])


def test_a_class_is_never_imported(tmp_path, caplog):
    def save_and_forget(value):
        type(value).__module__ = "this"  # Importing that module prints a poem.
        checkpoint = save(tmp_path / type(value).__name__, {"log": [value]})
        type(value).__qualname__ = "Gone"
        return checkpoint

    save_and_forget(collections.namedtuple("Pair", "a b")(1, 2)).restore({"log": (log := [])})
    assert_same(log, [(1, 2)])
    assert "holds a Pair, which comes back as plain data" in caplog.text
    assert "this" not in sys.modules


def test_an_object_whose_class_is_gone_or_would_run_code_is_not_rebuilt(tmp_path):
    class Note:
        pass

    checkpoint = save(tmp_path, {"log": [Note()]})
    Note.__del__ = lambda _: None
    with pytest.raises(mp.MismatchError, match="has to be made by the script"):
        checkpoint.restore({"log": []})
    Note.__qualname__ = "Gone"
    with pytest.raises(mp.MismatchError, match="Note, whose class isn't imported"):
        checkpoint.restore({"log": []})


def test_objects_that_are_rebuilt_share_what_they_shared(tmp_path):
    class Node:
        def __init__(self, parent, noise):
            self.parent, self.noise, self.children = parent, noise, []

    root = Node(None, random.Random(1))
    root.children = [Node(root, root.noise)]
    save(tmp_path, {"trees": [root]}).restore({"trees": (trees := [])})
    (child,) = trees[0].children
    assert child.parent is trees[0] is not root and child.noise is trees[0].noise
    assert child.noise.random() == root.noise.random()


def test_an_objects_iterator_is_refused_and_its_credential_is_left_out(tmp_path):
    class Client:
        pass

    client = Client()
    client.api_key, client.calls = "sk-0123456789abcdef0123", 3
    assert save(tmp_path / "a", {"client": client}).load() == {"client": {"calls": 3}}
    client.rows = iter([1])
    with pytest.raises(mp.UsageError, match=r"client\.rows can't be saved"):
        save(tmp_path / "b", {"client": client})


def test_a_member_that_the_enum_has_lost_is_a_mismatch(tmp_path):
    live = {"count": 0, "phase": enum.Enum("Phase", "HOT").HOT}
    with pytest.raises(mp.MismatchError, match="its Phase can't be rebuilt"):
        save(tmp_path, {"log": {"count": 5, "phase": Phase.COOL}}).restore({"log": live})
    assert live["count"] == 0


def test_a_model_inside_a_namespace_is_restored_in_place(tmp_path):
    saved, live = argparse.Namespace(net=network()), argparse.Namespace(net=(model := network()))
    save(tmp_path, {"all": saved}).restore({"all": live})
    assert live.net is model
    assert_same(copy_of(model), copy_of(saved.net))


def test_a_sparse_tensor_keeps_its_entries_as_they_are(tmp_path):
    def graph(*values):
        model = nn.Module()
        twice = torch.sparse_coo_tensor([[1, 1]], values, [3], check_invariants=True)
        model.register_buffer("edges", twice)
        return model

    live = graph(0.0, 0.0)
    checkpoint = save(tmp_path, {"model": graph(1.0, 2.0)})
    checkpoint.restore({"model": live})
    assert live.edges.to_dense().tolist() == [0, 3, 0]
    assert checkpoint.load()["model"]["edges"]._values().tolist() == [1, 2]
