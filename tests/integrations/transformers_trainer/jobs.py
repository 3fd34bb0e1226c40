"""Scripts that run as processes of their own: `python -m … JOB FOLDER …`."""

import os
import signal
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import milepost as mp
from milepost.integrations.transformers import Trainer
from tests.integrations.transformers_trainer.scripts import (
    Fault,
    Stock,
    Stream,
    Tokens,
    build,
    crash,
    differences,
    finish,
    steps_in,
)


def augmenting(folder, kind=Trainer, **settings):
    return build(folder, kind, data=Tokens(augment=True), dataloader_num_workers=2, **settings)


def struck(folder, kind, number, save_steps):
    os.setpgrp()
    fault = Fault(8, number)
    augmenting(
        folder, {"stock": Stock, "ours": Trainer}[kind], save_steps=save_steps, callbacks=[fault]
    ).train()


def sharded_model(folder):
    sharding = DistributedConfig(fsdp_size=2)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=sharding)


class WithAcceleratesFsdp2(Trainer):
    """Accelerate turns FSDP on only for GPUs, though its code runs on a CPU too."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        self.accelerator.state.distributed_type = accelerate.DistributedType.FSDP
        self.accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
        self.is_fsdp_enabled = True


def local_weights(trainer):
    values = trainer.model.state_dict().values()
    return [value.to_local() if hasattr(value, "to_local") else value for value in values]


def on_two_ranks(folder):
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    scripts = {
        "ddp": lambda: best | {"data": Tokens(augment=True)},
        "stream": lambda: {"data": Stream(), "max_steps": 6},
        "fsdp2 by accelerate": lambda: best | {"kind": WithAcceleratesFsdp2},
        "fsdp2 at load": lambda: best | {"model": sharded_model(folder / "llama")},
    }
    for name, settings in scripts.items():
        straight = finish(build(folder / name / "straight", **settings()))
        for step in (2, 3, 4):
            crash(build(folder / name / "crashed", **settings()), step)
        resumed = finish(build(folder / name / "crashed", **settings()))
        assert all(map(torch.equal, local_weights(resumed), local_weights(straight))), name
        assert differences(folder / name / "crashed", folder / name / "straight") == [], name
        is_sharded = any(hasattr(p, "placements") for p in resumed.model.parameters())
        assert is_sharded == name.startswith("fsdp2"), name
        last = mp.checkpoints(folder / name / "crashed")[-1]
        loaded = transformers.AutoModelForCausalLM.from_pretrained(last.path).state_dict()
        saved = last.load("model")["model"]
        assert all(torch.equal(value, saved[key]) for key, value in loaded.items()), name
        assert not is_sharded or not list(last.location.path.glob("model.*")), name

    class SignalToOneRank(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if (state.global_step, dist.get_rank()) == (1, 1):
                signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(mp.Interrupted):
        build(folder / "signalled", save_steps=100, callbacks=[SignalToOneRank()]).train()
    assert steps_in(folder / "signalled") == [2]
    dist.destroy_process_group()


if __name__ == "__main__":
    job, folder, *rest = sys.argv[1:]
    globals()[job](Path(folder), *(int(word) if word.isdigit() else word for word in rest))
