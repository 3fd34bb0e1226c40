"""A small training on the GPU."""

import torch
from torch import nn

from tests.checkpoint.support import fine_tuning

OVERLAPS = ["none", "optimizer", "all"]


def keep_the_gpu_busy():
    """Queues a kernel of a second or so, and returns the event of its end."""
    torch.cuda._sleep(2_000_000_000)
    return torch.cuda.current_stream().record_event()


def trained(width=2048):
    """Large enough that its copy outlasts a step which doesn't wait for it."""
    model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)).cuda()
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}
    step(state)
    return state


def step(state):
    state["optimizer"].zero_grad()
    inputs = torch.ones(4, state["model"][0].in_features, device="cuda").cumsum(0).sin()
    state["model"](inputs).pow(3).sum().backward()
    state["optimizer"].step()
    return state


def fine_tuning_on_the_gpu(width=256):
    state = fine_tuning(width)
    state["model"].cuda()
    return step(state)


class Average:
    """Keeps the tensors that it is given, as many EMA classes do."""

    def __init__(self, shadow=None):
        self.shadow = shadow

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]
