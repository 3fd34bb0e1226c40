"""A loop on Accelerate that resumes bit for bit. It learns to tell two spirals apart.

    accelerate launch examples/accelerate_loop.py runs/spirals

Kill it anywhere, and the same command resumes.
"""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn

import milepost as mp

STEPS = 600


def spirals(count: int = 2000) -> torch.utils.data.Dataset:
    labels, radii = torch.arange(count) % 2, torch.rand(count)
    angles = 8 * radii + torch.pi * labels
    points = radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    return torch.utils.data.TensorDataset(4 * points, labels)


def main(folder: str) -> None:
    accelerator = Accelerator(gradient_accumulation_steps=2, step_scheduler_with_optimizer=False)
    set_seed(0)
    model = nn.Sequential(nn.Linear(2, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    loader = mp.Loader(spirals(), 64, shuffle=True)  # It divides each batch between the ranks.

    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "data": loader}
    if accelerator.scaler:
        state["scaler"] = accelerator.scaler
    with mp.Checkpointer(folder, every=mp.Every(steps=100)) as saver:
        for step in range(saver.resume(state) + 1, STEPS + 1):
            for _ in range(accelerator.gradient_accumulation_steps):
                points, labels = (part.to(accelerator.device) for part in next(loader))
                with accelerator.accumulate(model):
                    loss = nn.functional.cross_entropy(model(points), labels)
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
            schedule.step()
            if saver.maybe_save(step, state):
                accelerator.print(f"step {step}: loss {loss.item():.3f}")
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
