"""`milepost check -- COMMAND`, on scripts with a loop of their own."""

import re
import sys

import pytest

from tests.support import ROOT, command

pytestmark = pytest.mark.slow

SCRIPT = """
import torch, milepost as mp
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(20, 4), 2, shuffle=True)
state = {"model": model, "optimizer": optimizer, "data": loader}
scale = 1.0
with mp.Checkpointer("real", every=mp.Every(steps=3), mirror="far") as saver:
    step = saver.resume(state)
    for epoch in range(step // len(loader), 50):
        for batch in loader:
            model(batch * scale).square().mean().backward()
            step += 1
            if step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            saver.maybe_save(step, state)
"""
DECAYING = SCRIPT.replace("step += 1", "step += 1; scale *= 0.9")


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    def run(script, *arguments):
        (tmp_path / "train.py").write_text(script)
        code = command("check", *(arguments or ("--", sys.executable, "train.py")))
        assert [path.name for path in tmp_path.iterdir() if path.suffix != ".py"] in (
            [],
            ["__pycache__"],
        )
        return code, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


def test_an_exact_script_is_killed_in_mid_accumulation_and_at_an_epochs_last_batch(check):
    code, text = check(SCRIPT)
    assert code == 0 and "Exact: killed and resumed after steps 1, 10, 11, the run" in text


def test_a_variable_that_is_left_out_is_named_and_the_advice_repairs_the_script(check):
    code, text = check(DECAYING)
    assert code == 1 and "The loop changes scale," in text
    advice = dict(re.findall(r"^  ([a-z_ ]+): +(.*)$", text, re.MULTILINE))
    repaired = (
        DECAYING.replace("with mp", f"{advice['before resume']}\nwith mp")
        .replace("resume(state)", f"resume(state); {advice['after resume']}")
        .replace("saver.maybe", f"{advice['before maybe_save']}; saver.maybe")
    )
    assert check(repaired)[0] == 0


def test_a_part_that_differs_between_any_two_runs_hides_no_other_difference(check):
    script = DECAYING.replace("batch * scale", "batch").replace(
        "saver.maybe", "buffer.rows.append(scale); saver.maybe"
    )
    buffer = "class Buffer: pass\nstate['buffer'] = buffer = Buffer()\n"
    buffer += "buffer.rows, buffer.unused = [], torch.Generator(); buffer.unused.seed()\n"
    code, text = check(script.replace("with mp", f"{buffer}with mp"))
    assert code == 1 and 'differs in state["buffer"].rows' in text


def test_a_script_without_a_seed_is_told_so(check):
    code, text = check(SCRIPT.replace("torch.manual_seed(0)", ""))
    assert code == 1 and "Two straight runs already differ at step 1" in text
    assert "Begin the script with torch.manual_seed(0), np.random.seed(0)" in text


def test_a_script_that_fails_or_has_no_loop_gets_a_clear_error(check):
    assert "by itself:" in (text := check("1 / 0")[1]) and "ZeroDivisionError" in text
    assert "has ended 0 steps" in check("")[1]


def test_a_script_that_is_given_as_an_experiment_is_refused_before_it_trains(check):
    code, text = check(SCRIPT, "train.py")
    assert code == 2 and "milepost check -- python SCRIPT" in text


def test_two_ranks_are_checked_under_torchrun(check):
    script = SCRIPT.replace(
        "optimizer = ",
        'torch.distributed.init_process_group("gloo")\n'
        "model = torch.nn.parallel.DistributedDataParallel(model)\noptimizer = ",
    )
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    code, text = check(script, "--", sys.executable, *launcher, *meeting, "train.py")
    assert code == 0 and "Exact" in text, text


def test_the_example_of_reinforcement_learning_is_exact(check):
    example = sys.executable, ROOT / "examples/reinforce.py", "real"
    code, text = check("", "--length", 80, "--", *example)
    assert code == 0 and "Exact" in text, text


WAY = """
import pathlib
from tests.lifecycle import ways

class Drifting(ways.Net):
    def forward(self, x, y, index=None):
        global calls
        calls += 1
        return {"loss": super().forward(x, y)["loss"] * calls}

calls = 0
ways.%s(pathlib.Path("real")).train(net=%s, mirror=pathlib.Path("far"))
"""


@pytest.mark.parametrize("way", ["Experiment", "Transformers", "Lightning"])
def test_every_way_in_is_checked_and_leaves_its_directory_alone(check, way, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    line = "--length", 2, "--", sys.executable, "train.py"
    code, text = check(WAY % (way, "ways.Counting"), *line)
    assert code == 0 and "Exact" in text, text
    code, text = check(WAY % (way, "Drifting"), *line)
    assert code == 1 and "the variable calls" in text, text
