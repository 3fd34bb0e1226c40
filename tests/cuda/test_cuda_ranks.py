"""Two ranks, each on a GPU of its own, under NCCL."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import milepost as mp
from tests.checkpoint.disks import quick
from tests.checkpoint.support import assert_same, copy_of, resume, save, steps_in
from tests.cuda.support import fine_tuning_on_the_gpu, keep_the_gpu_busy, step, trained
from tests.ranks import run_ranks
from tests.support import ROOT, differences, saved, train, train_until_crash
from tests.tasks import Regress


@pytest.fixture(autouse=True)
def _needs_two():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


def on_two_gpus(function, *arguments):
    return run_ranks(2, function, *arguments, backend="nccl")


def save_without_waiting(directory):
    for name, state in {"frozen": fine_tuning_on_the_gpu(), "norms": trained(64)}.items():
        with mp.Checkpointer(quick(directory / name), overlap="auto") as saver:
            for number in range(3):
                saver.save(number, step(state)).result()
            step(state)
            for buffer in state["model"].buffers():  # Each rank's begin to differ only now.
                buffer.data += dist.get_rank()
            expected = copy_of(state)
            busy = keep_the_gpu_busy()
            saver.save(3, state)
            assert not busy.query()
            step(state)
        assert resume(directory / name, state) == 3
        assert_same(copy_of(state), expected)


def test_the_host_does_not_wait_to_compare_the_ranks_copies(tmp_path):
    on_two_gpus(save_without_waiting, tmp_path)


def drift_apart(directory):
    state = trained(64)
    with mp.Checkpointer(quick(directory), every=mp.Every(steps=100), overlap="auto") as saver:
        for number in range(3):
            saver.save(number, step(state)).result()
        state["model"][0].weight.data[5, 5] += dist.get_rank()
        assert "no longer is" in str(saver.save(3, state).exception())
        expected = copy_of(state)
        assert saver.maybe_save(4, state)
    assert resume(directory, step(state)) == 4
    assert_same(copy_of(state), expected)


def test_copies_that_drift_apart_are_never_mixed_and_the_save_is_taken_again(tmp_path):
    on_two_gpus(drift_apart, tmp_path)
    assert 3 not in steps_in(tmp_path)


def save_with_one_ranks_metrics(directory):
    state, keep = trained(64), mp.Keep(best=1, metric="loss")
    with mp.Checkpointer(quick(directory), keep=keep, overlap="auto") as saver:
        for number in range(4):
            saver.save(number, step(state), {} if dist.get_rank() else {"loss": -number})


def test_ranks_agree_on_what_to_assume_though_only_one_gives_metrics(tmp_path):
    on_two_gpus(save_with_one_ranks_metrics, tmp_path)
    assert steps_in(tmp_path)[-1] == 3


class LateCodebook(Regress):
    """Has a large buffer, in which the ranks differ only after a warm-up."""

    def build_model(self):
        model = super().build_model()
        model.register_buffer("codes", torch.zeros(32 << 10))
        model.on_step = lambda result: result.step > 3 and model.codes.add_(dist.get_rank())
        return model


def train_with_a_late_codebook(run):
    train(
        mp.Experiment(LateCodebook(), 4, save=mp.Every(steps=1), eval=mp.Evaluation(every_steps=1)),
        run,
    )


def test_a_last_save_that_is_dropped_is_taken_again_with_its_scores(tmp_path):
    on_two_gpus(train_with_a_late_codebook, tmp_path)
    last = saved(tmp_path)[-1]
    assert last.step == 4 and "eval_dev/loss" in last.scores


def test_a_tensor_beside_a_model_on_another_gpu_comes_back_there(tmp_path):
    def state_with(model_on, value):
        return {"model": nn.Linear(1, 1, device=model_on), "plain": {"x": value}}

    for number, (model_on, tensor_on) in enumerate([("cuda:0", "cuda:1"), ("cuda:1", "cuda:0")]):
        checkpoint = save(tmp_path, state_with(model_on, torch.ones(1, device=tensor_on)), number)
        checkpoint.restore(state := state_with(model_on, None))
        assert state["plain"]["x"].device == torch.device(tensor_on)
    save(tmp_path, state_with("cuda:1", torch.ones(1, device="cuda:1")), 2)
    resume(tmp_path, state := state_with("cuda:0", None))
    assert state["plain"]["x"].device == torch.device("cuda:0")


def save_after_disagreeing(directory):
    """The ranks plan differently, so each takes its snapshot again, with another layout."""
    state = fine_tuning_on_the_gpu()
    with mp.Checkpointer(quick(directory)) as saver:
        saver._writer._pipeline._grouping.takes_hints = dist.get_rank() == 1
        assert_same(saver.save(0, state).result().load(), copy_of(state))


def test_a_snapshot_that_is_taken_again_is_not_overwritten_by_the_first(tmp_path):
    on_two_gpus(save_after_disagreeing, tmp_path)


@dataclass(frozen=True)
class OnlySplit(Regress):
    """Its plan leaves the norm out, and it makes a tensor that `to` wouldn't move."""

    def build_model(self):
        model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        model.register_buffer("shift", torch.ones(1))
        model.scale = torch.full((1,), 2.0, device=mp.context().device)
        return model

    def mesh_shape(self, world_size):
        return {"tp": world_size}

    def parallelize(self, model, mesh):
        parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})

    def build_optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), foreach=False)

    def loss(self, model, batch):
        return (model(batch["x"]) * model.scale + model.shift - batch["y"]).square().mean()


EXPERIMENT = mp.Experiment(Regress(norm=True, count=16), 7, save=mp.Every(steps=1), ema_decay=0.9)
LAYOUTS = {
    "ddp": replace(EXPERIMENT, clip_norm=1.0),
    "fsdp": replace(EXPERIMENT, parallel="fsdp", clip_norm=1.0),
    "tp": replace(EXPERIMENT, task=OnlySplit()),
}


def train_twice(name, folder):
    train(LAYOUTS[name], folder / "straight")
    train_until_crash(LAYOUTS[name], folder / "crashed", 6)
    train(LAYOUTS[name], folder / "crashed")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_resume_is_exact(tmp_path, name):
    on_two_gpus(train_twice, name, tmp_path)
    assert differences(tmp_path / "straight", tmp_path / "crashed") == []


@dataclass(frozen=True)
class Deep(Regress):
    def build_model(self):
        blocks = (nn.Linear(256, 256, bias=False) for _ in range(8))
        return nn.Sequential(nn.Linear(4, 256), *blocks, nn.Linear(256, 1))


def peak_of_a_stage_change(run):
    """Above what the GPU held before, and as a share of the whole model."""

    def grow(old, new):
        held["at most"] = torch.cuda.max_memory_allocated()
        new.load_state_dict(old.state_dict())

    def begin_measuring(result):
        if result.step == 2:
            torch.cuda.reset_peak_memory_stats()
            held["before"] = torch.cuda.memory_allocated()

    held, stages = {}, [mp.Stage(Deep(), 2), mp.Stage(Deep(), 1, grow=grow)]
    experiment = mp.Experiment(mp.Progressive(stages), parallel="fsdp")
    with mp.Trainer(experiment, run, hooks=[begin_measuring]) as trainer:
        trainer.train()
    return (held["at most"] - held["before"]) / (8 * 256 * 256 * 4)


def test_a_stage_change_never_gathers_the_whole_model_on_a_gpu(tmp_path):
    assert max(on_two_gpus(peak_of_a_stage_change, tmp_path)) < 0.5


@pytest.mark.parametrize("is_made_current", [True, False])
def test_a_ranks_generator_follows_it_to_another_device(tmp_path, monkeypatch, is_made_current):
    torch.rand(5, device="cuda:0")
    save(tmp_path, {"rng": mp.RNG()})
    expected = torch.rand(5, device="cuda:0").tolist()
    monkeypatch.setenv("LOCAL_RANK", "1")
    with torch.cuda.device(int(is_made_current)):
        resume(tmp_path, {"rng": mp.RNG()})
    assert torch.rand(5, device="cuda:1").tolist() == expected


def test_a_sidecar_takes_the_spare_gpu_and_a_bare_cuda_call_means_that_one(tmp_path):
    class Scaled(Regress):
        def evaluate(self, model, batch):
            return {"device": (model(batch["x"]) * torch.ones(1).cuda()).device.index}

    experiment = mp.Experiment(Scaled(), 1)
    train(experiment, tmp_path)
    mp.RunnerManager(experiment, tmp_path).run("eval_dev")
    assert saved(tmp_path)[-1].scores["eval_dev/device"] == torch.cuda.device_count() - 1
    assert torch.cuda.current_device() == 0


def agree_on_a_signal(folder):
    dist.new_group = None  # Its sockets would bind to whatever the host's name resolves to.
    state = {"weights": torch.ones(2).cuda()}
    with pytest.raises(mp.Interrupted) as stop, mp.Checkpointer(folder, every=mp.Every(9)) as saver:
        saver.maybe_save(1, state)
        if dist.get_rank():
            signal.raise_signal(signal.SIGUSR1)
        saver.maybe_save(2, state)
    return stop.value.code - 128


def test_the_ranks_agree_on_a_signal_through_mileposts_own_channel(tmp_path):
    assert on_two_gpus(agree_on_a_signal, tmp_path) == [signal.SIGUSR1] * 2


class FailingOnOneRank(Regress):
    def loss(self, model, batch):
        if os.environ["RANK"] == "1":
            raise mp.UsageError("This rank fails.")
        dist.barrier()
        return super().loss(model, batch)


failing = mp.Experiment(FailingOnOneRank(), 2)


def test_a_failed_rank_exits_while_the_others_are_in_a_collective(tmp_path):
    line = [sys.executable, "-m", "tests.torchrun", "--nproc-per-node=2", "-m", "milepost"]
    line += ["train", "tests.cuda.test_cuda_ranks:failing", tmp_path]
    with subprocess.Popen(line, cwd=ROOT, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert "This rank fails." in job.communicate(timeout=180)[1]
        finally:
            job.terminate()
    assert job.returncode == 1
