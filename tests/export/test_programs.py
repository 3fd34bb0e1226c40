import logging
import subprocess
import sys
from dataclasses import dataclass

import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import milepost as mp
from milepost.recipes import charlm
from tests.export.models import (
    Regression,
    declaring,
    experiment,
    export,
    program,
    record,
    trained,
    weights,
    wrapping,
)


def test_every_format_gives_the_trained_models_answers(tmp_path):
    model, x = trained(experiment, tmp_path), torch.randn(7, 3)
    names = ["inference.onnx", "inference.pt2", "inference_accel.pt2", "model.safetensors"]
    assert export(experiment, tmp_path) == record(tmp_path)["files"] == names
    assert_close(weights(tmp_path), model.state_dict(), rtol=0, atol=0)
    assert_close(program(tmp_path)(x), model(x))
    session = onnxruntime.InferenceSession(tmp_path / "inference_graphs/inference.onnx")
    assert_close(torch.from_numpy(session.run(None, {"input": x.numpy()})[0]), model(x))
    accelerated = program(tmp_path, "inference_accel.pt2")
    assert_close(accelerated(x[:2].bfloat16()), model(x[:2]).bfloat16(), atol=0.03, rtol=0.03)
    with pytest.raises((AssertionError, RuntimeError)):
        accelerated(x.bfloat16())


def test_an_example_batch_of_one_still_gives_a_dynamic_batch(tmp_path):
    export(mp.Experiment(Regression(batch_size=1), steps=1), tmp_path, formats="portable")
    assert [len(program(tmp_path)(torch.randn(n, 3))) for n in (1, 2, 50)] == [1, 2, 50]


@dataclass
class Answer:
    value: torch.Tensor


@pytest.mark.slow
def test_programs_load_without_milepost_or_the_users_classes(tmp_path):
    export(wrapping(lambda model, x: Answer(model(x))), tmp_path, formats="portable,accel")
    script = """
import sys
sys.modules["milepost"] = sys.modules["tests"] = None
import torch
for name, x in ("inference", torch.ones(5, 3)), ("inference_accel", torch.ones(2, 3).bfloat16()):
    print(list(torch.export.load(name + ".pt2").module()(x)["value"].shape))
"""
    folder = tmp_path / "inference_graphs"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
    assert printed.splitlines() == ["[5, 1]", "[2, 1]"]


def test_each_of_several_tasks_gets_its_own_programs(tmp_path):
    both = mp.Experiment(mp.MultiTask({"a": Regression(), "b": Regression(width=5)}), steps=2)
    model, x = trained(both, tmp_path), torch.randn(3, 3)
    assert export(both, tmp_path, formats=["portable", "accel"]) == [
        f"{task}_inference{kind}.pt2" for task in "ab" for kind in ("", "_accel")
    ]
    for task in "ab":
        assert_close(program(tmp_path, f"{task}_inference.pt2")(x), model[task](x))
    assert export(both, tmp_path, formats="portable", signatures="b") == ["b_inference.pt2"]


def test_the_user_picks_among_named_signatures(tmp_path):
    x = torch.randn(2, 3)
    two = declaring(
        lambda model: {
            "default": mp.Signature(model, (x,), files={"notes.txt": "both"}),
            "embed": mp.Signature(model[0], (x,), files={"notes.txt": "both"}),
        }
    )
    names = ["inference.pt2", "inference_embed.pt2", "notes.txt"]
    assert export(two, tmp_path, formats="portable") == names
    assert export(two, tmp_path, formats="portable", signatures=["embed"]) == names[1:]
    assert program(tmp_path, "inference_embed.pt2")(x).shape == (2, 4)
    with pytest.raises(mp.UsageError, match=r"Did you mean embed\? This model has: default, embed"):
        export(two, tmp_path, signatures="embd")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(1)

    def forward(self, x, *, factor=1, offset):
        return self.layer(x) * factor + offset


class ByKeywords(Regression):
    def build_model(self):
        return Scaled()

    def loss(self, model, batch):
        return model(batch[0], factor=0, offset=batch[1]).mean()


def test_by_default_the_model_is_exported_as_the_loss_calls_it(tmp_path):
    export(mp.Experiment(ByKeywords(), steps=1), tmp_path, formats="portable")
    offset = torch.randn(6, 1)
    assert_close(program(tmp_path)(torch.randn(6, 3), offset), offset)


def test_dynamic_shapes_may_go_by_name_and_depend_on_each_other(tmp_path):
    def pool(x, pairs):
        return x + pairs.unflatten(0, (-1, 2)).sum(1)

    rows = Dim("rows", min=2, max=5)
    shapes = {"pairs": {0: 2 * rows}, "x": {0: rows}}
    signature = mp.Signature(pool, (torch.randn(3), torch.randn(6)), shapes)
    export(declaring(lambda _: {"default": signature}), tmp_path, formats="portable")
    assert program(tmp_path)(torch.ones(4), torch.ones(8)).tolist() == [3] * 4


def test_a_program_doesnt_carry_the_data_that_its_example_is_a_view_of(tmp_path):
    data = torch.randn(100_000, 3)
    viewing = declaring(lambda model: {"default": mp.Signature(model, (data[:2],))})
    export(viewing, tmp_path, formats="portable")
    assert (tmp_path / "inference_graphs/inference.pt2").stat().st_size < data.nbytes / 10


@torch.library.custom_op("milepost_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda m, x: m(x) + torch.compiler.is_exporting(), "differs from the model's"),
        (lambda m, x: m(x) if x.shape[0] < 4 else -m(x), r"fails on inputs of shape \[5, 3\]"),
        (lambda m, x: m(x) if x.shape[0] > 1 else -m(x), r"inputs of shape \[1, 3\]"),
        (lambda m, x: m(x) if x.sum() > 0 else -m(x), "data-dependent"),
        (lambda m, x: double(m(x)), "an operator that torch alone lacks"),
    ],
)
def test_a_program_that_isnt_the_model_is_never_published(tmp_path, function, why):
    with pytest.raises(mp.MilepostError, match=f"inference.pt2 can't be exported.*{why}") as error:
        export(wrapping(function), tmp_path)
    assert "\n" not in str(error.value)
    assert not (tmp_path / "inference_graphs").exists()
    trained(wrapping(function), tmp_path)
    assert export(wrapping(function), tmp_path, formats="weights") == ["model.safetensors"]


@pytest.mark.slow
def test_a_format_that_the_model_cant_take_is_left_out_unless_it_was_named(tmp_path, caplog):
    # The inverse has no bfloat16 kernel, and onnxruntime draws other random numbers.
    awkward = wrapping(lambda m, x: (m(x) + 9)[..., None].inverse()[..., 0] + torch.rand_like(x))
    assert export(awkward, tmp_path) == ["inference.pt2"]
    assert record(tmp_path)["skipped"].keys() == {"inference.onnx", "inference_accel.pt2"}
    assert "inference_accel.pt2 is left out" in caplog.text
    with pytest.raises(mp.MilepostError, match=r"inference\.onnx can't be exported.*differs"):
        export(wrapping(lambda m, x: m(x) + torch.rand_like(x)), tmp_path, formats="onnx")


def test_without_its_extra_onnx_is_skipped_with_the_install_command(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    caplog.set_level(logging.INFO, "milepost")
    assert "inference.onnx" not in export(experiment, tmp_path)
    assert 'pip install ".[onnx]"' in caplog.text
    with pytest.raises(mp.UsageError, match="pip install"):
        export(experiment, tmp_path, formats="onnx")


@pytest.mark.parametrize(
    ("signatures", "message"),
    [
        (lambda m, x: mp.Signature(m, (x,)), "must return a dict"),
        (lambda m, x: {"default": mp.Signature(m, x)}, "inputs are a tuple"),
        (lambda m, x: {"a/b": mp.Signature(m, (x,))}, "can't be a signature's name"),
        (lambda m, x: {"a": mp.Signature(m, (Answer(x),))}, "won't have your classes"),
        (lambda m, x: {"a": mp.Signature(m, (x,), {"y": None})}, "dynamic_shapes names"),
        (lambda m, x: {"a": mp.Signature(m, (x,), files={"a/b": ""})}, "can't be a file's name"),
        (lambda m, x: {"a": mp.Signature(m, (x,), files={"export.json": ""})}, "would be named"),
    ],
)
def test_a_wrong_signature_is_explained(tmp_path, signatures, message):
    with pytest.raises(mp.UsageError, match=message):
        export(declaring(lambda model: signatures(model, torch.ones(2, 3))), tmp_path)


@pytest.mark.slow
def test_the_character_model_exports_with_its_tied_weights_and_any_prompt_length(tmp_path):
    task = charlm.CharLM(layers=1, width=8, heads=2, context=8)
    small = mp.Experiment(task, steps=2)
    model = trained(small, tmp_path)
    assert {"alphabet.json", "inference.onnx", "inference_accel.pt2"} < {*export(small, tmp_path)}
    fresh = task.build_model()
    fresh.load_state_dict(weights(tmp_path))
    for shape in (1, 1), (3, 5), (2, 8):
        tokens = torch.randint(20, shape)
        assert_close(program(tmp_path)(tokens), model(tokens))
        assert_close(fresh(tokens), model(tokens))
