"""The same experiments on several ranks. Each launch covers much, since one takes seconds."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist

import milepost as mp
from tests.ranks import Died, run_ranks
from tests.support import ROOT, differences, saved, saved_steps, score_in, train, train_until_crash
from tests.tasks import Fated, Points, Regress, regress
from tests.trainer.test_trainer import Gan

MODES = pytest.mark.parametrize("mode", ["ddp", "fsdp"])

# 13 samples in batches of 4 leave a last batch that one of two ranks has no share of.
STEADY = mp.Experiment(Regress(dropout=0.0, count=13, width=7), 20, accumulate=2, clip_norm=1.0)


def weights(run, part="model"):
    return saved(run)[-1].load(part)[part]


def samples(results):
    return [
        result.per_example["index"].tolist() if result.per_example else [] for result in results
    ]


def train_and_list_samples(experiment, run, steps=None):
    return samples(train(experiment, run, steps))


@MODES
def test_two_ranks_equal_one_with_the_same_global_batch(tmp_path, mode):
    alone = train_and_list_samples(STEADY, tmp_path / "one")
    first, second = run_ranks(
        2, train_and_list_samples, replace(STEADY, parallel=mode), tmp_path / "two"
    )
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == list(map(sorted, alone))
    torch.testing.assert_close(
        weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=1e-5
    )


def test_a_run_goes_from_2_sharded_ranks_to_1_to_3_replicas(tmp_path):
    alone = train_and_list_samples(STEADY, tmp_path / "one")
    run = tmp_path / "moving"
    legs = [
        run_ranks(2, train_and_list_samples, replace(STEADY, parallel="fsdp"), run, 5),
        [train_and_list_samples(STEADY, run, 6)],
        run_ranks(3, train_and_list_samples, STEADY, run),
    ]
    steps = [
        sorted(i for share in step for i in share)
        for leg in legs
        for step in zip(*leg, strict=True)
    ]
    assert steps == list(map(sorted, alone))
    torch.testing.assert_close(weights(run), weights(tmp_path / "one"), rtol=0, atol=1e-5)


def varied(mode):
    several = mp.MultiTask(
        {"a": Fated(width=7), "b": Fated(width=7, data="stateful")}, {"a": 2, "b": 1}, ("0",)
    )
    stages = [
        mp.Stage(Fated(frozen=True, width=7), 2),
        mp.Stage(Fated(width=7, norm=True, batch=6, count=12), 4),
        mp.Stage(several, 4),
    ]
    return mp.Experiment(
        mp.Progressive(stages),
        parallel=mode,
        save=mp.Every(steps=2),
        accumulate=2,
        ema_decay=0.9,
        precision="float16",
        clip_norm=1.0,
        eval=mp.Evaluation(every_steps=3),
        export=mp.Exporting(every_steps=4),
    )


def train_with_fate(experiment, run, fate):
    os.environ["FATE"] = str(fate)
    try:
        return train_and_list_samples(experiment, run)
    except (RuntimeError, mp.MilepostError) as error:
        return error
    except mp.Interrupted as interruption:
        return interruption.code


@pytest.mark.slow
@MODES
def test_a_killed_rank_and_a_signalled_one_cost_no_bit_through_stages_and_tasks(tmp_path, mode):
    experiment, run = varied(mode), tmp_path / "run"
    expected = run_ranks(2, train_and_list_samples, experiment, tmp_path / "straight")
    for fate in ("5.SIGKILL.1", "7.SIGTERM.1"):
        (tmp_path / fate).touch()
    survivor, killed = run_ranks(2, train_with_fate, experiment, run, tmp_path, deaths=True)
    assert isinstance(survivor, Exception) and killed == Died(-signal.SIGKILL)
    assert run_ranks(2, train_with_fate, experiment, run, tmp_path) == [143, 143]
    assert saved_steps(run)[-1] == 7
    assert run_ranks(2, train_with_fate, experiment, run, tmp_path) == [
        rank[7:] for rank in expected
    ]
    assert differences(tmp_path / "straight", run) == []

    in_place = score_in(run / "eval_dev/score-00000010.txt")
    mp.RunnerManager(experiment, run).run("eval_again")
    alone = score_in(run / "eval_again/score-00000010.txt")
    assert in_place["a/loss"] == pytest.approx(alone["a/loss"])
    exported = mp.checkpoints(run / "exported_ckpts")[-1].load()["model"]
    torch.testing.assert_close(exported, weights(run, "averaged"), rtol=0, atol=0)


def crash_and_resume(experiment, folder):
    train(experiment, folder / "straight")
    train_until_crash(experiment, folder / "resumed", 4)
    train(experiment, folder / "resumed")


def test_three_replicas_resume_exactly(tmp_path):
    run_ranks(
        3, crash_and_resume, mp.Experiment(Regress(width=301), 6, save=mp.Every(steps=3)), tmp_path
    )
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []


@dataclass(frozen=True)
class Ranked(Regress):
    def build_data(self, split):
        return mp.Loader(Points(21), 4)

    def build_metrics(self):
        from torchmetrics.regression import SpearmanCorrCoef  # Or every rank waits seconds for it.

        return {"rho": SpearmanCorrCoef()}

    def evaluate(self, model, batch):
        output = self.loss(model, batch)
        return replace(
            output, metrics={**output.metrics, "rho": (model(batch["x"])[:, 0], batch["y"][:, 0])}
        )


def evaluate(mode, run):
    with mp.Trainer(mp.Experiment(Ranked(), 1, parallel=mode), run) as trainer:
        return trainer.evaluate(), trainer.evaluate(5)["counter"]


@pytest.mark.slow
@MODES
@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef`")
def test_a_set_that_does_not_divide_by_the_ranks_scores_as_on_one(tmp_path, mode):
    expected, counter = evaluate(mode, tmp_path / "one")
    for scores, counters in run_ranks(2, evaluate, mode, tmp_path / "two"):
        assert scores | {"counter": 0} == pytest.approx(expected | {"counter": 0})
        assert (counter, counters) == (5, 10)


def diverge(mode, folder):
    task = Regress(count=40, batch=2, shuffle=False, poison=(7,))
    experiment = mp.Experiment(task, 5, parallel=mode, save=mp.Every(steps=2))
    with pytest.raises(mp.DivergedError, match="at step 4"):
        train(experiment, folder / "failed")
    return train_and_list_samples(
        replace(experiment, divergence=mp.Divergence(1)), folder / "healed"
    )


@pytest.mark.slow
@MODES
def test_all_ranks_react_together_to_one_ranks_nan(tmp_path, mode):
    assert run_ranks(2, diverge, mode, tmp_path) == [
        [[0], [2], [4], [4], [8], [10]],
        [[1], [3], [5], [5], [9], [11]],
    ]


def train_gan(mode, run):
    with mp.Trainer(mp.Experiment(Gan(), 3, parallel=mode), run) as trainer:
        trainer.train()
    return [getattr(p, "full_tensor", p.detach)().tolist() for p in trainer.model.parameters()]


def test_a_train_step_keeps_the_ranks_weights_equal_in_both_modes(tmp_path):
    first, second = run_ranks(2, train_gan, "ddp", tmp_path / "ddp")
    assert first == second
    run_ranks(2, train_gan, "fsdp", tmp_path / "fsdp")
    torch.testing.assert_close(weights(tmp_path / "fsdp"), weights(tmp_path / "ddp"))


@dataclass(frozen=True)
class SelfSharding(Regress):
    def parallelize(self, model, mesh):
        dist.fsdp.fully_shard(model, mesh=mesh)


def sharded_units(task, run):
    experiment = mp.Experiment(task, 9, parallel="fsdp", save=mp.Every(seconds=0.01))
    with mp.Trainer(experiment, run) as trainer:
        trainer.train()
    return [name for name, module in trainer.model.named_modules() if hasattr(module, "reshard")]


@pytest.mark.slow
@pytest.mark.parametrize(("task", "units"), [(Regress(), ["", "0", "4"]), (SelfSharding(), [""])])
def test_a_task_may_shard_its_own_model(tmp_path, task, units):
    assert run_ranks(2, sharded_units, task, tmp_path) == [units, units]


@pytest.mark.slow
def test_torchrun_heals_a_killed_rank(tmp_path):
    run_ranks(2, train_and_list_samples, regress, tmp_path / "straight")
    (tmp_path / "6.SIGKILL.1").touch()
    launch = [sys.executable, "-m", "tests.torchrun", "--nproc-per-node=2", "--max-restarts=1"]
    job = ["-m", "milepost", "train", "tests.tasks:regress", tmp_path / "healed"]
    result = subprocess.run(
        [*launch, *job],
        env=dict(os.environ, FATE=str(tmp_path)),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "6.SIGKILL.1").exists()
    assert result.stdout.count("has finished, at step 12") == 1
    assert differences(tmp_path / "straight", tmp_path / "healed") == []
