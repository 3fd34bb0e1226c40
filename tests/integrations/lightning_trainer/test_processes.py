"""Real kills, and two ranks."""

import os
import signal

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import milepost as mp
from milepost.integrations.lightning import Trainer
from tests.integrations.lightning_trainer.support import (
    Act,
    Measured,
    Net,
    assert_same,
    crash,
    fit,
    loader,
    resumed_at,
    steps,
    validation,
    weights,
)
from tests.ranks import run_ranks
from tests.support import exit_code, fork
from tests.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore")
SCRIPT = {
    "accumulate_grad_batches": 2,
    "saving": {"every_n_train_steps": 1, "save_last": True},
    "data": lambda: loader(32, num_workers=1),
    "max_epochs": 2,
}


def _start_and_kill(folder):
    """Forks twice more, so that both trainers share one import of Lightning."""
    for name, kind in {"ours": Trainer, "stock": pl.Trainer}.items():
        if not (child := os.fork()):

            def kill(run=folder / name):
                wait_until((run / "last.ckpt").exists)
                os.kill(os.getpid(), signal.SIGKILL)

            try:
                fit(folder / name, kind=kind, also=[Act(5, kill)], **SCRIPT)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def test_after_a_sigkill_ours_ends_bit_for_bit_and_the_stock_trainer_doesnt(tmp_path):
    assert exit_code(fork(_start_and_kill, tmp_path)) == 0
    ours = fit(tmp_path / "ours", **SCRIPT)
    assert ours.ckpt_path
    assert_same(weights(ours), weights(fit(tmp_path / "straight", **SCRIPT)))

    stock = fit(tmp_path / "stock", kind=pl.Trainer, ckpt_path="last", **SCRIPT)
    straight = fit(tmp_path / "stock straight", kind=pl.Trainer, **SCRIPT)
    assert stock.ckpt_path and stock.global_step == straight.global_step
    assert not torch.equal(weights(stock)["net.0.weight"], weights(straight)["net.0.weight"])


class Sharded(Net):
    def configure_model(self):
        if not isinstance(self.net[0].weight, DTensor):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def _whole(trainer):
    parameters = trainer.lightning_module.named_parameters()
    return {n: (p.full_tensor() if isinstance(p, DTensor) else p).detach() for n, p in parameters}


def _on_two_ranks(folder, name):
    def settings():
        sharding = {"strategy": ModelParallelStrategy(2, 1), "module": Sharded}
        return {
            **({"strategy": "ddp", "module": Measured} if name == "ddp" else sharding),
            "devices": 2,
            "data": lambda: loader(48),
            "accumulate_grad_batches": 2,
            "val_check_interval": 3,  # In the middle of an accumulation.
            "saving": {"monitor": "val_loss", "save_top_k": -1},
            "max_epochs": 2,
        }

    straight = _whole(fit(folder / name / "straight", **settings()))
    run, is_second = folder / name / "broken", os.environ["RANK"] == "1"
    crash(run, 4, **settings())
    stop = Act(6, lambda: is_second and os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(mp.Interrupted):
        fit(run, also=[stop], **settings())
    assert steps(run)[-1] == 4
    resumed = fit(run, **settings())
    assert resumed_at(resumed) == 4
    assert_same(_whole(resumed), straight)
    path = resumed.checkpoint_callback.best_model_path
    resumed.test(dataloaders=validation(), ckpt_path="best", verbose=False)
    assert_same(_whole(resumed), dict(Net.load_from_checkpoint(path).net.named_parameters("net")))
    return straight


def _take_over_a_sharded_run(folder):
    for kind, epochs in ((pl.Trainer, 1), (Trainer, 2)):
        sharding = {"strategy": ModelParallelStrategy(2, 1), "module": Sharded, "devices": 2}
        trainer = fit(folder, kind=kind, max_epochs=epochs, saving={}, **sharding)
    assert trainer.ckpt_path.endswith("epoch=0-step=2.ckpt") and steps(folder) == [4]


class Averaging(Net):
    def validation_step(self, batch):
        self.log("mean", batch.mean(), batch_size=len(batch), sync_dist=True)


def _on_two_ranks_each_way(folder):
    uneven = lambda: mp.Loader(torch.tensor([0.0, 0, 0, 0, 10]), 4)  # noqa: E731
    settings = {"module": Averaging, "val": uneven, "strategy": "ddp", "devices": 2}
    assert fit(folder / "mean", max_epochs=1, **settings).callback_metrics["mean"] == 2
    _take_over_a_sharded_run(folder / "stock")
    return {name: _on_two_ranks(folder, name) for name in ("ddp", "fsdp2")}


def test_ddp_and_fsdp2_resume_exactly_and_one_ranks_signal_stops_both(tmp_path):
    ends, _ = run_ranks(2, _on_two_ranks_each_way, tmp_path)
    alone = Net.load_from_checkpoint(tmp_path / "fsdp2/broken")
    assert_same(dict(alone.named_parameters()), ends["fsdp2"])
