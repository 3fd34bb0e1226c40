"""A module's own loader decides what fits, and a mismatch changes nothing."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import milepost as mp
from milepost.checkpoint.load import restoration
from tests.checkpoint.support import assert_same, copy_of, network, save, train, training
from tests.tasks import Merging, Resizing


def test_a_buffer_that_its_loader_resizes_is_taken(tmp_path):
    saved, live = nn.Sequential(Resizing(2, 2)), nn.Sequential(Resizing(2, 2))
    saved(torch.ones(3, 2))
    save(tmp_path, {"model": saved}).restore({"model": live})
    assert_same(copy_of(live), copy_of(saved))


@pytest.mark.parametrize("width", [3, None], ids=["another shape", "another key"])
def test_what_the_loader_refuses_too_is_a_mismatch_that_changes_nothing(tmp_path, width):
    saved = nn.Sequential(Resizing(2, 2), nn.Linear(2, 2))
    live = nn.Sequential(Resizing(2, width or 2, bias=bool(width)), nn.Linear(2, 2))
    saved(torch.ones(3, 2))
    before = copy_of(live)
    with pytest.raises(mp.MismatchError, match=r"model\.0\.(weight is \[2, 2\]|bias is there)"):
        save(tmp_path, {"model": saved}).restore({"model": live})
    assert_same(copy_of(live), before)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_keys_that_a_hook_renames_are_taken(tmp_path):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 3)))
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)))
    save(tmp_path, {"model": old}).restore({"model": new})
    assert torch.equal(new[0].weight, old[0].weight)


class InRadians(nn.Linear):
    """Its first version kept the bias in degrees."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}bias"] = state[f"{prefix}bias"].deg2rad()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("kind", [nn.Linear, InRadians])
@pytest.mark.parametrize("as_dict", [False, True])
def test_a_loader_is_told_the_version_that_was_saved(tmp_path, kind, as_dict):
    saved = nn.Sequential(kind(1, 1))
    checkpoint = save(tmp_path, {"model": saved.state_dict() if as_dict else saved})
    restored, loaded = nn.Sequential(InRadians(1, 1)), nn.Sequential(InRadians(1, 1))
    checkpoint.restore({"model": restored})
    loaded.load_state_dict(checkpoint.load()["model"])
    expected = saved[0].bias if kind is InRadians else saved[0].bias.deg2rad()
    assert torch.equal(restored[0].bias, expected) and torch.equal(loaded[0].bias, expected)


def test_a_state_dict_keeps_its_metadata(tmp_path):
    state = network().state_dict()
    assert save(tmp_path, {"all": {"a": state}}).load()["all"]["a"]._metadata == state._metadata


def test_a_model_whose_state_dict_has_only_its_adapter_resumes(tmp_path):
    class AdapterOnly(Merging):
        def state_dict(self):
            return {k: v for k, v in super().state_dict().items() if k in ("up", "down")}

    saved, live = AdapterOnly(2, 2), AdapterOnly(2, 2)
    save(tmp_path, {"model": saved}).restore({"model": live})
    assert_same(copy_of(live), copy_of(saved))


def test_a_value_that_no_loader_takes_back_is_a_mismatch(tmp_path):
    class Counting(nn.Linear):
        count = 0

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[f"{prefix}count"] = torch.tensor(self.count)

    saved = Counting(1, 1)
    saved.count = 3
    with pytest.raises(mp.MismatchError, match=r"model\.count is not taken"):
        save(tmp_path, {"model": saved}).restore({"model": Counting(1, 1)})


@pytest.mark.parametrize("saved_mode", [True, False])
@pytest.mark.parametrize("live_mode", [True, False])
def test_weights_are_loaded_in_the_mode_in_which_they_were_saved(tmp_path, saved_mode, live_mode):
    saved, live = nn.Sequential(Merging(2, 2)), nn.Sequential(Merging(2, 2))
    for model in (saved, live):
        nn.init.normal_(model[0].up)
    save(tmp_path, {"model": saved.train(saved_mode)}).restore({"model": live.train(live_mode)})
    assert live[0].training == live_mode
    torch.testing.assert_close(live(torch.ones(2)), saved(torch.ones(2)))


@pytest.mark.parametrize("wrapped", [(True, False), (False, True)], ids=["off", "on"])
def test_activation_checkpointing_can_be_switched_at_a_resume(tmp_path, wrapped):
    def build(is_wrapped):
        model = network()
        for index in (0, 1) if is_wrapped else ():
            model[index] = checkpoint_wrapper(model[index])
        return training(model=model)

    first, second = map(build, wrapped)
    save(tmp_path, train(first)).restore(second)
    assert_same(copy_of(train(second)["optimizer"]), copy_of(train(first)["optimizer"]))


@pytest.mark.parametrize("named", [False, True])
def test_a_group_that_was_added_is_added_and_thawed_again(tmp_path, named, caplog):
    def of(layer, name):
        return layer.named_parameters(name) if named else layer.parameters()

    def build():
        model = network()
        model[:2].requires_grad_(False)
        return {"model": model, "optimizer": torch.optim.Adam(of(model[2], "2"))}

    first, second = train(build()), build()
    body = first["model"][0].requires_grad_(True)
    first["optimizer"].add_param_group({"params": of(body, "0"), "lr": 0.5})
    save(tmp_path, train(first)).restore(second)
    assert_same(copy_of(train(second, 2)["model"]), copy_of(train(first, 2)["model"]))
    assert "added and trained again, starting with model.0.weight" in caplog.text


class Picky:
    def __init__(self, size):
        self.size, self.seen = size, [size]

    def state_dict(self):
        return {"size": self.size, "seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]
        assert state["size"] == self.size


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("last", [Picky, lambda size: mp.Loader(range(size), 1)])
def test_a_mismatch_in_the_last_part_leaves_all_others_as_they_were(
    tmp_path, monkeypatch, last, is_large
):
    def build(size):
        state = train(training(), size) | {"log": {"size": size}, "rng": mp.RNG()}
        schedule = torch.optim.lr_scheduler.StepLR(state["optimizer"], size)
        return state | {"schedule": schedule, "last": last(size)}

    if is_large:
        monkeypatch.setattr(restoration, "_ALL_OR_NOTHING_BYTES", 0)
    checkpoint, live = save(tmp_path, build(2)), build(3)
    before = copy_of(live)
    with pytest.raises(mp.MismatchError) as caught:
        checkpoint.restore(live)
    assert_same(copy_of(live), before)
    assert not hasattr(caught.value, "__notes__")


def test_a_refusal_in_a_state_too_large_to_back_up_says_that_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(restoration, "_UNDO_BYTES", 0)
    checkpoint = save(tmp_path, {"model": network(), "last": Picky(1)})
    with pytest.raises(mp.MismatchError, match="Part of the state is overwritten"):
        checkpoint.restore({"model": network(), "last": Picky(2)})
