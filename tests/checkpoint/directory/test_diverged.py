"""Checkpoints whose weights aren't finite never push out the last good one."""

import math

import pytest
import torch
from torch import nn

import milepost as mp
from tests.checkpoint.support import steps_in
from tests.lifecycle import ways
from tests.support import command


def save_steps(folder, model, steps, spoil=None, **options):
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), eps=1e-3)}
    model.weight.grad = torch.zeros_like(model.weight)
    with mp.Checkpointer(folder, **{"keep": mp.Keep(last=1)} | options) as saver:
        for step in steps:
            state["optimizer"].step()
            if spoil is not None and step >= 3:
                model.weight.data[-1, -step:] = spoil
            saver.save(step, state)


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_last_good_one_stays_until_there_is_another(tmp_path, dtype, value):
    save_steps(tmp_path, nn.Linear(9, 3, dtype=dtype), range(1, 6), value)
    assert steps_in(tmp_path) == [2, 5]
    good = nn.Linear(9, 3, dtype=dtype)
    good.bias.data[:2] = torch.tensor([1, -1], dtype=dtype) * torch.finfo(dtype).max
    save_steps(tmp_path, good, [6])
    assert steps_in(tmp_path) == [6]


def test_it_stays_whole_in_the_mirror_and_through_prune_and_a_restart(tmp_path, capsys):
    near, far, model = tmp_path / "near", tmp_path / "far", nn.Linear(1500, 1500)
    options = {"keep": mp.Keep(last=2, resumable=1), "mirror": far}
    save_steps(near, model, range(1, 6), math.nan, **options)
    save_steps(near, model, range(6, 13), **options)  # Unchanged weights are shared, not written.
    assert command("prune", near, "--keep.last", 1, "--yes") == 0
    assert "last with finite weights" in capsys.readouterr().out
    assert steps_in(near) == [2, 12]
    for side in (near, far):
        assert (mp.checkpoints(side)[0].step, mp.checkpoints(side)[0].is_resumable) == (2, True)


@pytest.mark.parametrize(("spoil", "steps"), [(None, [6]), (math.nan, [2, 6])])
def test_a_mask_of_infinities_is_no_divergence(tmp_path, spoil, steps):
    model = nn.Linear(9, 3)
    model.register_buffer("mask", torch.full((600, 600), -math.inf).triu(1))
    save_steps(tmp_path, model, range(1, 7), spoil)
    assert steps_in(tmp_path) == steps


HOSTED = [pytest.param(way, marks=pytest.mark.slow) for way in (ways.Transformers, ways.Lightning)]


@pytest.mark.parametrize("kind", [ways.OwnLoop, ways.Experiment, *HOSTED])
def test_every_way_in_keeps_it(tmp_path, kind, monkeypatch):
    built, build = [], ways.Net.__init__

    def build_with_a_spare_weight(net):  # The loss stays finite, so nothing else notices.
        build(net)
        net.register_buffer("spare", torch.zeros(2))
        built.append(net)

    monkeypatch.setattr(ways.Net, "__init__", build_with_a_spare_weight)
    way = kind(tmp_path)
    if kind is ways.Lightning:  # Its callback would pin every checkpoint.
        from lightning.pytorch import callbacks

        pinning = callbacks.ModelCheckpoint.__init__
        monkeypatch.setattr(
            callbacks.ModelCheckpoint,
            "__init__",
            lambda *given, **options: pinning(*given, **options | {"save_top_k": 1}),
        )
    way.train({6: lambda: [net.spare.fill_(math.nan) for net in built]}, keep=mp.Keep(last=1))
    assert way.saved_steps() == [4, 12]
