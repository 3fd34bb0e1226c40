"""An export holds the model and all that it needs, and nothing of the data or the machine."""

import sys
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import milepost as mp
from milepost.experiment.context import Context
from milepost.export.graph import graph_text
from tests.export.models import Regression, contents, export, program, trained
from tests.support import ROOT

ROWS = torch.rand(8, 3, generator=torch.Generator().manual_seed(1)) + 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, x):
        return self.layer(x)


def experiment_of(net, call=lambda model, batch: model(batch["x"]), batch_size=2):
    @dataclass(frozen=True)
    class Private(Regression):
        def build_model(self):
            return net()

        def build_data(self, split):
            rows = [{"x": row, "name": f"patient {n}"} for n, row in enumerate(ROWS)]
            return mp.Loader(rows, batch_size)

        def loss(self, model, batch):
            return call(model, batch).square().mean()

    return mp.Experiment(Private(), steps=1)


def assert_private(run):
    """A .pt2 file is a zip archive without compression."""
    rows = [row.view(torch.uint8).numpy().tobytes() for row in (*ROWS, *ROWS.bfloat16())]
    for name, content in contents(run).items():
        for secret in (*rows, b"patient", *(str(path).encode() for path in (ROOT, sys.prefix))):
            assert secret not in content, (name, secret)


def test_no_file_holds_the_training_batch_or_a_local_path(tmp_path):
    trained(experiment := experiment_of(Net), tmp_path)
    assert len(export(experiment, tmp_path)) == 4
    assert_private(tmp_path)


class Remembering(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(3), persistent=False)

    def forward(self, x):
        self.last.copy_(x[0])
        return self.layer(x)


def test_a_buffer_that_each_call_writes_keeps_no_example(tmp_path):
    export(experiment_of(Remembering), tmp_path, formats="portable,accel")
    assert_private(tmp_path)


class Centred(Net):
    def __init__(self):
        super().__init__()
        self.centre = ROWS[0, :1]

    def forward(self, x):
        return self.layer(x - self.centre)


def test_a_constant_doesnt_carry_the_data_that_it_is_a_view_of(tmp_path):
    export(experiment_of(Centred), tmp_path, formats="portable")
    assert_private(tmp_path)


class OfTheWholeBatch(Net):
    def forward(self, batch):
        return self.layer(batch["x"])


@pytest.mark.parametrize("batch_size", [2, 8])
def test_text_that_the_model_is_given_but_doesnt_use_is_left_out(tmp_path, batch_size):
    experiment = experiment_of(OfTheWholeBatch, lambda model, batch: model(batch), batch_size)
    model = trained(experiment, tmp_path)
    export(experiment, tmp_path, formats="portable")
    assert_private(tmp_path)
    assert_close(program(tmp_path)({"x": ROWS[:5]}), model({"x": ROWS[:5]}))


class Shifted(Net):
    context = 0

    def forward(self, x, shift=0):
        return self.layer(x + torch.as_tensor(shift) + self.context)


def through_an_attribute(model, batch):
    model.context = batch["x"][0]
    return model(batch["x"])


@pytest.mark.parametrize("batch_size", [2, 8])
@pytest.mark.parametrize(
    "call",
    [
        lambda model, batch: model(batch["x"], shift=batch["x"][0].numpy()),
        lambda model, batch: model(batch["x"], batch["x"][0].tolist()),
        through_an_attribute,
    ],
)
def test_data_that_would_become_a_constant_is_refused(tmp_path, call, batch_size):
    with pytest.raises(mp.UsageError, match="one training batch built in"):
        export(experiment_of(Shifted, call, batch_size), tmp_path)


def test_the_graphs_text_has_no_number_of_the_batch_and_no_local_path():
    class Weighted(Regression):
        def build_data(self, split):
            return [(ROWS, 0.4271)]

        def loss(self, model, batch):
            return model(batch[0]).mean() * batch[1]

    task, job = Weighted(), Context(0, 1, torch.device("cpu"), 0)
    text = graph_text(mp.Experiment(task, steps=1), 0, task.build_model(), "train", job)
    assert "aten.mul" in text
    assert "0.4271" not in text and ".py" not in text


class WithAScale(Net):
    scale = 1.0

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


def test_weights_that_would_lose_state_are_refused(tmp_path):
    trained(experiment := experiment_of(WithAScale), tmp_path)
    with pytest.raises(mp.MilepostError, match="would lose _extra_state"):
        export(experiment, tmp_path)
    assert export(experiment, tmp_path, formats="portable") == ["inference.pt2"]
