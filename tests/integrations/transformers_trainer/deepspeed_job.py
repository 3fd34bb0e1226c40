"""ZeRO's three stages on two CPU ranks: `torchrun --nproc-per-node=2 -m … FOLDER`."""

import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState

import milepost as mp
from tests.checkpoint.support import flip
from tests.integrations.transformers_trainer.scripts import (
    Stock,
    Tokens,
    Trainer,
    build,
    crash,
    finish,
    losses,
    steps_in,
    tiny_model,
)

# That operator takes over a minute to compile, and gloo does its work too.
deepspeed.comm.torch.build_shm_op = lambda: None
# Transformers counts one rank where DeepSpeed has no GPU.
transformers.TrainingArguments.world_size = property(lambda _: 2)
transformers.TrainingArguments.process_index = property(lambda _: dist.get_rank())


def script(folder, stage, kind=Trainer):
    AcceleratorState._reset_state(reset_partial_state=True)
    config = {
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True},
        "bf16": {"enabled": True},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    settings = {"bf16": True, "optim": "adamw_torch", "save_total_limit": 3, "logging_steps": 1}
    data = Tokens(32, augment=kind is Trainer)
    return build(folder, kind, model=tiny_model(), data=data, deepspeed=config, **settings)


def shards(trainer):
    return [getattr(p, "ds_tensor", p).detach() for p in trainer.model.parameters()]


def main(folder):
    dist.init_process_group("gloo")
    for stage in (1, 2, 3):
        straight, run = finish(script(folder / f"straight {stage}", stage)), folder / str(stage)
        assert straight.deepspeed.zero_optimization_stage() == stage
        for step in (2, 4, 6):
            crash(script(run, stage), step)
        dist.barrier()
        if not dist.get_rank():
            flip(next(run.glob("checkpoint-6/global_step*/*rank_1*optim_states.pt")))
        dist.barrier()
        resumed = finish(script(run, stage))
        assert all(map(torch.equal, shards(resumed), shards(straight))), stage
        assert losses(resumed) == losses(straight), stage
        assert steps_in(run) == [6, 7, 8] and any(run.glob(".milepost/damaged-*")), stage
        mp.checkpoints(run)[-1].verify()
        again = finish(script(folder / f"stock {stage}", stage, Stock), str(run / "checkpoint-7"))
        assert again.state.global_step == 8
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
