"""A follower doesn't read again what its model still holds, and never scores what it doesn't."""

import gc
import weakref

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.checkpoint.load import read_cache, restoration
from tests.checkpoint.disks import CountingDisk, quick
from tests.checkpoint.support import assert_same, fine_tuning, rot, steady_file, train
from tests.tasks import Merging

FROZEN = 256 * 256 * 4


@pytest.fixture(params=["read aside", "read in place"])
def _either_way(request, monkeypatch):
    if request.param == "read in place":
        monkeypatch.setattr(restoration, "_ALL_OR_NOTHING_BYTES", 0)


def save_run(directory, state=None, before_save=lambda step, model: None):
    state = state or fine_tuning()
    with mp.Checkpointer(quick(directory), keep=mp.Keep(last=None)) as saver:
        for step in range(1, 5):
            before_save(step, train(state)["model"])
            saver.save(step, state).result()


def follow(directory, model, evaluate=lambda step, model: None):
    """Whether each restore has read the frozen layer. Each must give the saved weights."""
    disk, was_read = CountingDisk(), []
    for checkpoint in mp.watch(disk.at(directory)):
        disk.bytes_read.clear()
        checkpoint.restore({"model": model})
        was_read.append(disk.bytes_read["model"] >= FROZEN)
        held = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
        assert_same(held, dict(checkpoint.load("model")["model"]))
        evaluate(checkpoint.step, model)
    return was_read


@pytest.mark.usefixtures("_either_way")
def test_frozen_weights_are_read_once(tmp_path):
    save_run(tmp_path)
    assert follow(tmp_path, fine_tuning()["model"]) == [True, False, False, False]


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    "spoil",
    [
        lambda model: model[1].weight.data[-1, -1].neg_(),
        lambda model: model[1].weight.data.copy_(model[1].weight.data.flip(0)),
        lambda model: model.half().float(),
        lambda model: model.__setitem__(1, nn.Linear(256, 256)),
    ],
    ids=["one element", "order", "cast", "new layer"],
)
def test_what_an_evaluation_has_changed_is_read_again(tmp_path, spoil):
    save_run(tmp_path)
    read = follow(tmp_path, fine_tuning()["model"], lambda step, model: step == 2 and spoil(model))
    assert read == [True, False, True, False]


@pytest.mark.usefixtures("_either_way")
def test_what_the_trainer_has_changed_is_read_again(tmp_path):
    save_run(tmp_path, before_save=lambda step, model: step == 3 and model[1].weight.data.add_(1))
    assert follow(tmp_path, fine_tuning()["model"])[:3] == [True, False, True]


@pytest.mark.usefixtures("_either_way")
def test_a_layer_that_rewrites_its_weight_when_the_restore_switches_its_mode(tmp_path):
    def adapted():
        state = fine_tuning()
        state["model"][1] = Merging(256, 256).requires_grad_(False)
        nn.init.normal_(state["model"][1].up)
        return state

    state = adapted()
    frozen = state["model"][1].weight.detach().clone()
    save_run(tmp_path, state)
    model, seen = adapted()["model"], []
    model.register_load_state_dict_post_hook(lambda m, _: seen.append(m[1].weight.detach().clone()))
    for checkpoint in mp.watch(tmp_path):
        checkpoint.restore({"model": model})
        # The weight equals the stored one now, and won't once the restore has unmerged it.
        model.eval()[1].weight.data.copy_(frozen)
    assert_same(seen, [frozen] * 4)


def test_without_memory_for_fingerprints_everything_is_read(tmp_path, monkeypatch):
    def refuse(tensors):
        raise torch.OutOfMemoryError

    save_run(tmp_path)
    monkeypatch.setattr(read_cache, "fingerprints", refuse)
    assert follow(tmp_path, fine_tuning()["model"]) == [True] * 4


def test_all_but_a_followers_restore_still_find_damage(tmp_path):
    save_run(tmp_path)
    model, following = fine_tuning()["model"], mp.watch(tmp_path)
    next(following).restore({"model": model})
    second = next(following)
    rot(steady_file(second))
    second.restore({"model": model})
    plain = mp.Checkpoint(second.path)
    for read in (second.verify, second.load, lambda: plain.restore({"model": model})):
        with pytest.raises(mp.DamagedError):
            read()
    following.close()


def test_a_follower_keeps_no_tensor_alive(tmp_path):
    save_run(tmp_path)
    for checkpoint in mp.watch(tmp_path):
        model = fine_tuning()["model"]
        checkpoint.restore({"model": model})
        memory = weakref.ref(model[1].weight.untyped_storage())
        assert memory() is not None
        del model
        gc.collect()
        assert memory() is None
        break


def test_a_sidecar_evaluator_reads_frozen_weights_once(tmp_path):
    save_run(tmp_path)
    disk = CountingDisk()
    mp.SidecarEvaluator(
        fine_tuning()["model"],
        [torch.ones(2, 3)],
        disk.at(tmp_path),
        evaluate=lambda model, batch: {"mean": model(batch).mean()},
        all_checkpoints=True,
    ).start()
    assert len({checkpoint.scores["eval/mean"] for checkpoint in mp.checkpoints(tmp_path)}) == 4
    assert FROZEN < disk.bytes_read["model"] < 1.5 * FROZEN
