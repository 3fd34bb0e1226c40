import numpy as np
import pytest
import torch

import milepost as mp
from milepost.checkpoint import are_twins
from milepost.checkpoint import comparison as comparing
from milepost.checkpoint.comparison import compare
from tests.checkpoint.support import file_of, flip, save, train, training

NAN = float("nan")


def differences(tmp_path, first, second):
    return [str(d) for d in compare(save(tmp_path / "a", first), save(tmp_path / "b", second, 2))]


def test_equal_states_have_no_differences_whatever_their_order_or_ties(tmp_path):
    tensor = torch.tensor([NAN, 1])
    first = {"x": {"a": tensor, "b": tensor, "c": NAN}}
    assert differences(tmp_path, first, {"x": {"c": NAN, "b": tensor.clone(), "a": tensor}}) == []


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (torch.ones(3), torch.tensor([1, 1.5, 3]), "x.v: 2 of 3 elements differ, by up to 2"),
        (torch.tensor(0.0), torch.tensor(-0.0), "x.v: 1 of 1 elements differ, by up to 0"),
        (np.arange(2), np.array([0, 4]), "x.v: 1 of 2 elements differ, by up to 3"),
        (np.array(["a"]), np.array(["b"]), "x.v: 1 of 1 elements differ"),
        (torch.ones(2), torch.ones(3), "x.v: torch.float32 [2] against torch.float32 [3]"),
        ([1, 2], [1, 3], "x.v[1]: 2 against 3"),
        ([1], (1,), "x.v (type): 'list' against 'tuple'"),
        (1, 1.0, "x.v: type int against float"),
        ({"a": 1}, {"a": 1, "b": 2}, "x.v.b: only in the second"),
    ],
)
def test_a_difference_says_where_and_by_how_much(tmp_path, first, second, expected):
    assert differences(tmp_path, {"x": {"v": first}}, {"x": {"v": second}}) == [expected]


def test_optimizer_state_is_named_by_its_parameter_in_batches_of_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(comparing, "_BATCH_BYTES", 20)
    state = train(training())
    first = save(tmp_path, state)
    state["optimizer"].state[state["model"][2].bias]["exp_avg"][0] += 1
    (difference,) = compare(first, save(tmp_path, state, 2))
    assert (difference.part, difference.path) == ("optimizer", "optimizer.model.2.bias.exp_avg")


def test_twins_are_known_by_their_checksums_and_still_read(tmp_path):
    state = {"model": {"weight": torch.randn(9, 9)}, "at": {"n": 1}}
    first, second = save(tmp_path / "a", state), save(tmp_path / "b", state, 2)
    assert are_twins(first, second)
    for number, change in enumerate([{"at": {"n": 1.0}}, {"model": {"weight": torch.zeros(9, 9)}}]):
        other = save(tmp_path / str(number), state | change)
        assert not are_twins(first, other)
        assert [found.part for found in compare(first, other)] == list(change)
    flip(file_of(second, "model"))
    for check in (are_twins, compare):
        with pytest.raises(mp.DamagedError):
            check(first, second)
