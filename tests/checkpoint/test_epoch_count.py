"""`Every(epochs=…)` in a loop of the user's own."""

import pytest
from torch import nn

import milepost as mp
from milepost.integrations.common import Options


def new_state():
    return {"model": nn.Linear(1, 1), "data": mp.Loader(range(10), 4)}


def open_saver(folder, epochs=1):
    return mp.Checkpointer(folder, every=mp.Every(epochs=epochs), keep=mp.Keep(last=None))


def steps_in(folder):
    return [checkpoint.step for checkpoint in mp.checkpoints(folder)]


def test_a_for_loop_saves_at_each_epochs_last_batch(tmp_path):
    state, step = new_state(), 0
    with open_saver(tmp_path) as saver:
        for _ in range(3):
            for _ in state["data"]:
                step += 1
                saver.maybe_save(step, state)
    assert steps_in(tmp_path) == [3, 6, 9]


@pytest.mark.parametrize("is_built_late", [False, True])
def test_a_resumed_loop_saves_where_a_straight_one_does(tmp_path, is_built_late):
    for last in (7, 13, 19):
        state = new_state()
        with open_saver(tmp_path, epochs=2) as saver:
            first = saver.resume((lambda _, state=state: state) if is_built_late else state)
            for step in range(first + 1, last):
                next(state["data"])
                saver.maybe_save(step, state)
    assert steps_in(tmp_path) == [6, 12, 18]


def test_a_loop_may_ask_once_an_epoch_and_with_a_new_nested_loader(tmp_path):
    with open_saver(tmp_path) as saver:
        for epoch in (1, 2):
            state = {"nested": new_state()}
            list(state["nested"]["data"])
            saver.maybe_save(epoch, state)
    assert steps_in(tmp_path) == [1, 2]


class Unsized:
    def __iter__(self):
        return iter(range(10))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": {}}, "this state has none"),
        ({"dev": mp.Loader(range(3), 1)}, "this state has data; dev"),
        ({"data": mp.Loader(range(10), 4, sampler=Unsized())}, "needs data with a length"),
    ],
)
def test_a_state_without_one_loader_of_a_length_is_refused_at_once(tmp_path, change, message):
    with open_saver(tmp_path) as saver:
        with pytest.raises(mp.UsageError, match=message):
            saver.resume(new_state() | change)
        with pytest.raises(mp.UsageError, match=message):
            saver.maybe_save(1, new_state() | change)
        with pytest.raises(mp.UsageError, match="needs the state's Loader"):
            saver.is_due(1)


def test_the_plug_ins_point_to_their_hosts_settings():
    with pytest.raises(mp.UsageError, match=r"save_strategy.*every_n_epochs"):
        Options.take_from({"every": mp.Every(epochs=1)})
