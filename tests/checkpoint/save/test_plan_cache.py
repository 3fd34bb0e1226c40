"""A capture that reuses the last one's work must equal one that doesn't."""

import pytest
import torch
from torch import nn

from milepost.checkpoint.save.capture import Capture
from tests.checkpoint.support import train, training


def setting(get):
    def change(state):
        state["model"][2].weight.data = get(state["model"])

    return change


def slot(state):
    return state["optimizer"].state[state["model"][0].weight]


def swap_parameters_but_not_their_memory(state):
    first, second = state["model"][0], state["model"][2]
    first.bias, second.bias = second.bias, first.bias
    first.bias.data, second.bias.data = second.bias.data, first.bias.data


CHANGES = {
    "nothing": lambda state: None,
    "a step": train,
    "reshaped in place": setting(lambda model: model[2].weight.data.view(-1)),
    "another dtype in place": lambda state: state["model"][1].register_buffer(
        "running_mean", state["model"][1].running_mean.view(torch.int32)
    ),
    "untied": lambda state: setattr(state["model"][3], "weight", nn.Parameter(torch.ones(4, 4))),
    "a tie turned": lambda state: setattr(
        state["model"][3], "weight", nn.Parameter(state["model"][2].weight.data.t())
    ),
    "swapped": swap_parameters_but_not_their_memory,
    "renamed": lambda state: state["model"].add_module("last", state["model"]._modules.pop("3")),
    "a part renamed": lambda state: state.update(net=state.pop("model")),
    "a part before": lambda state: state.update(model=nn.Linear(2, 2), net=state["model"]),
    "a part that shares": lambda state: state.update(ema=state["model"][0]),
    "a loose alias": lambda state: state.update(alias=slot(state)["exp_avg"]),
    "a slot renamed": lambda state: slot(state).update(other=slot(state).pop("exp_avg_sq")),
    "a plain slot": lambda state: slot(state).update(step=3),
    "a rate": lambda state: state["optimizer"].param_groups[0].update(lr=0.5),
    "frozen": lambda state: state["model"][0].requires_grad_(False),
    "reordered": lambda state: state["optimizer"].param_groups[0]["params"].reverse(),
    "no optimizer": lambda state: state.pop("optimizer"),
}


def facts(capture):
    sources = [(source.data_ptr(), source.stride()) for source in capture.sources]
    return capture.trees, capture.specs, capture.deferred, sources


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("change", CHANGES)
def test_whatever_changes_between_saves_is_captured(change, world_size):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].weight = model[2].weight
    state = train(training(model=model))
    first = Capture(state, "all", 0, world_size, earlier={})
    CHANGES[change](state)
    second = Capture(state, "all", 0, world_size, earlier=first.cached)
    assert facts(second) == facts(Capture(state, "all", 0, world_size))
    if change in ("nothing", "a step", "a rate"):
        assert all(old is new for old, new in zip(first.specs, second.specs, strict=True))
