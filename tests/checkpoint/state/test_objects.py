"""Everyday objects restore into the live state, and load as plain data."""

import argparse
import datetime
import enum
import json
import random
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
from tests.checkpoint.support import assert_same, copy_of, network, read_manifest, save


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


def test_a_class_that_the_live_state_lacks_is_not_looked_up_and_is_warned_of(tmp_path, caplog):
    checkpoint, log = save(tmp_path, {"log": [Best(1, 2.0)]}), []
    checkpoint.restore({"log": log})
    assert_same(log, [(1, 2.0)])
    assert "holds a Best, which comes back as plain data" in caplog.text
    assert __name__ not in json.dumps(read_manifest(checkpoint.path))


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
