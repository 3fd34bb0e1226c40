"""A buffer that comes, goes or changes its form during training is restored as it was saved."""

from functools import partial

import pytest
import torch
from torch import nn

import milepost as mp

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def network():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model[0].register_buffer("seen", torch.zeros(2))
    model[0].register_buffer("later", None)
    return model


def tie(model):
    mask = torch.rand(4)
    for layer in model:
        layer.register_buffer("mask", mask)


CHANGES = {
    "added": lambda model: model[1].register_buffer("mask", torch.rand(4) > 0.5),
    "filled": lambda model: setattr(model[0], "later", torch.rand(3)),
    "grown": lambda model: setattr(model[0], "seen", torch.rand(5, 2)),
    "cast": lambda model: setattr(model[0], "seen", torch.ones(2, dtype=torch.int64)),
    "emptied": lambda model: setattr(model[0], "seen", None),
    "deleted": lambda model: delattr(model[0], "seen"),
    "tied": tie,
}


def save_around(change, directory):
    """Saves step 1 before the change and step 2 after it."""
    model = network()
    with mp.Checkpointer(directory) as saver:
        saver.resume({"model": model})
        saver.save(1, {"model": model})
        change(model)
        saver.save(2, {"model": model})
    return model


@pytest.mark.parametrize("change", CHANGES)
def test_a_loop_resumes_with_its_changed_buffers_and_can_go_back(tmp_path, change):
    trained, resumed = save_around(CHANGES[change], tmp_path), network()
    with mp.Checkpointer(tmp_path) as saver:
        assert saver.resume({"model": resumed}) == 2
        saver.save(3, {"model": resumed})
    first, _, last = mp.checkpoints(tmp_path)
    last.restore({"model": (again := network())})
    for model in (resumed, again):
        assert_equal(model.state_dict(), trained.state_dict())
        assert hasattr(model[0], "seen") == (change != "deleted")
        assert change != "tied" or model[0].mask is model[1].mask
    first.restore({"model": again})
    assert_equal(again.state_dict(), first.load("model")["model"])


def test_a_buffer_that_the_saved_model_was_built_with_is_still_a_misfit(tmp_path):
    save_around(CHANGES["added"], tmp_path)
    other = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    with pytest.raises(mp.MismatchError, match=r"model\.0\.seen is there but not here"):
        mp.checkpoints(tmp_path)[-1].restore({"model": other})
    assert not hasattr(other[1], "mask")
