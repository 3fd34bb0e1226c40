"""Real libraries' workloads and the demo's recipe, killed and resumed on a GPU."""

import os
import signal
from dataclasses import replace

import pytest

import milepost as mp
from milepost.recipes import charlm
from tests import simulated_gpu
from tests.integrations import zoo
from tests.integrations.conftest import pretrained  # noqa: F401
from tests.integrations.test_zoo import experiment_of
from tests.support import differences, exit_code, fork, saved, train, train_until_crash

pytestmark = pytest.mark.filterwarnings("ignore")

BEYOND_THE_SIMULATOR = {
    **dict.fromkeys([zoo.QLora, zoo.EightBitLora, zoo.BitsAndBytesAdamW], "its own kernels"),
    **dict.fromkeys([zoo.SparseEmbeddings, zoo.SparseMomentum], "sparse tensors"),
    zoo.LowBitAdamW: "compiled kernels",
    zoo.QuantizationAware: "a kernel that resizes its inputs",
}


@pytest.mark.parametrize("kind", zoo.ZOO, ids=lambda kind: kind.__name__)
def test_a_workload_resumes_exactly_and_is_scored(kind, pretrained, tmp_path):  # noqa: F811
    if simulated_gpu.KIND and kind in BEYOND_THE_SIMULATOR:
        pytest.skip(f"needs {BEYOND_THE_SIMULATOR[kind]}")
    experiment = experiment_of(kind(pretrained), 4, deterministic=True)
    experiment = replace(experiment, eval=mp.Evaluation(device="cuda"))
    straight, crashed = tmp_path / "straight", tmp_path / "crashed"
    train(experiment, straight)
    train_until_crash(experiment, crashed, 3)
    train(replace(experiment, eval=mp.Evaluation(every_steps=4)), crashed)
    assert differences(straight, crashed) == []
    mp.RunnerManager(experiment, straight).run("eval_dev")
    assert saved(straight)[-1].scores["eval_dev/loss"] == saved(crashed)[-1].scores["eval_dev/loss"]


def demo():
    task = replace(charlm.experiment.task, layers=2, width=96, context=32, batch_size=16)
    return replace(charlm.experiment, task=task, steps=10, save=mp.Every(steps=2))


def train_until_signalled(run, step, number):
    def strike(result):
        if result.step == step:
            os.kill(os.getpid(), number)

    with mp.Trainer(replace(demo(), deterministic=True), run, hooks=[strike]) as trainer:
        assert next(trainer.model.parameters()).is_cuda
        trainer.train()


def test_the_demos_recipe_killed_and_resumed_equals_an_undisturbed_run(tmp_path):
    straight, killed = tmp_path / "straight", tmp_path / "killed"
    train_until_signalled(straight, None, None)
    assert exit_code(fork(train_until_signalled, killed, 5, signal.SIGKILL)) == -signal.SIGKILL
    assert exit_code(fork(train_until_signalled, killed, 7, signal.SIGTERM)) == 143
    assert saved(killed)[-1].step == 7
    train_until_signalled(killed, None, None)
    assert differences(straight, killed) == []
