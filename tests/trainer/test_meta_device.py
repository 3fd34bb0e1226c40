"""Models that are built on the meta device, in one process."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.data import rng
from milepost.experiment.builders import build_model
from milepost.experiment.context import Context
from tests.tasks import Regress


def built(make, initialise=None):
    @dataclass(frozen=True)
    class Empty(Regress):
        def build_model(self):
            with torch.device("meta"):
                return make()

    if initialise:
        Empty.init_weights = lambda self, model: initialise(model)
    return build_model(mp.Experiment(Empty(), 1), 0, Context(0, 1, torch.device("cpu"), 0))


def with_a_buffer(dtype):
    model = nn.Module()
    model.register_buffer("table", torch.ones(3, 3, dtype=dtype), persistent=False)
    return model


def test_any_code_gives_the_values_that_it_would_give_a_real_model():
    def make():
        return nn.Sequential(
            nn.Embedding(5, 4, padding_idx=2), nn.MultiheadAttention(4, 2), nn.BatchNorm1d(4)
        )

    def initialise(model):
        model[0].reset_parameters()
        nn.init.orthogonal_(model[1].out_proj.weight)
        model[1]._reset_parameters()
        model[2].reset_parameters()
        model[2].bias.copy_(model[0].weight[1] * model[0].weight.std())

    expected = make()
    with rng.isolated(0, "init", 0), torch.no_grad():
        initialise(expected)
    torch.testing.assert_close(
        built(make, initialise).state_dict(), expected.state_dict(), rtol=0, atol=0
    )


def test_a_model_with_no_initialiser_is_refused():
    with pytest.raises(mp.UsageError, match=r"Give Empty an init_weights\(model\) method"):
        built(lambda: nn.Linear(2, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_a_tensor_that_is_left_whole_or_in_part_is_named(dtype):
    for initialise in (lambda _: None, lambda model: model.table.triu_(1)):
        with pytest.raises(mp.UsageError, match="leaves all or part of table without values"):
            built(lambda: with_a_buffer(dtype), initialise)
    model = built(lambda: with_a_buffer(dtype), lambda model: model.table.fill_(1).triu_(1))
    assert model.table.sum() == 3


def test_a_tensor_that_is_neither_a_parameter_nor_a_buffer_is_refused():
    def make():
        model = nn.Linear(2, 2)
        model.positions = [torch.arange(3)]
        return model

    with pytest.raises(mp.UsageError, match="positions is on the meta device"):
        built(make, nn.Linear.reset_parameters)
