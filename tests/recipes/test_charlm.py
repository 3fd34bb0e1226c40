import math

import pytest
import torch

import milepost as mp
from milepost.recipes.charlm import CharLM
from milepost.recipes.charlm_grow import stack
from tests.support import command, saved, score_in

SMALL = ["--task.width", 32, "--eval.steps", 2]


@pytest.mark.slow
def test_it_learns_and_ends_with_the_best_checkpoint_the_cost_and_a_sample(tmp_path, capsys):
    line = [
        "run",
        "charlm",
        tmp_path,
        *SMALL,
        "--task.layers",
        1,
        "--task.lr",
        0.01,
        "--steps",
        100,
    ]
    assert command(*line, "--task.sample_length", 20, "--jobs", "trainer,eval_dev,decoder_dev") == 0
    output, progress = capsys.readouterr()
    first, last = (
        score_in(tmp_path / f"eval_dev/score-{step:08d}.txt")["loss"] for step in (0, 100)
    )
    assert first == pytest.approx(math.log(len(CharLM().corpus[0])), abs=0.2)
    assert last < 3
    assert "step 100/100 | loss" in progress and "\x1b" not in progress
    for text in (
        "has finished, at step 100",
        "Best checkpoint",
        "ckpt-00000100",
        "lost to saving",
        "sample:",
    ):
        assert text in output


def test_no_prediction_sees_the_future_or_the_held_out_text():
    task = CharLM(width=16)
    model, tokens = task.build_model(), torch.arange(10)[None]
    torch.testing.assert_close(model(tokens)[:, :5], model(tokens[:, :5]))
    train, dev = (task.build_data(split).dataset for split in ("train", "dev"))
    assert train.starts[-1] + task.context < dev.starts[0] == len(task.corpus[1]) * 9 // 10
    assert len(dev[len(dev) - 1][1]) == task.context


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"short", "too short"),
        ("é".encode("cp1252") * 999, "set --task.encoding"),
    ],
)
def test_an_unusable_text_says_why(tmp_path, content, message):
    (tmp_path / "t.txt").write_bytes(content)
    with pytest.raises(mp.UsageError, match=message):
        CharLM(tmp_path / "t.txt")


def test_stacking_repeats_the_layers_in_order():
    old, new = (CharLM(width=16, layers=layers).build_model() for layers in (2, 4))
    stack(old, new)
    assert torch.equal(new.head.weight, old.embedding.weight)
    for index, block in enumerate(new.blocks):
        torch.testing.assert_close(block.state_dict(), old.blocks[index % 2].state_dict())


@pytest.mark.slow
def test_the_growing_model_doubles_its_depth_on_the_users_text(tmp_path):
    (tmp_path / "t.txt").write_text("to be or not " * 99)
    line = ["train", "charlm-grow", tmp_path / "run", "--task.text", tmp_path / "t.txt", *SMALL]
    assert command(*line, "--task.lengths", "2,2,2", "--save.steps", 2) == 0
    models = [checkpoint.load("model")["model"] for checkpoint in saved(tmp_path / "run")]
    assert [sum(key.endswith("mlp_in.weight") for key in model) for model in models] == [1, 1, 2, 4]
    assert models[-1]["embedding.weight"].shape == (7, 32)
