"""An experiment with a secret, which is also that of `fixtures/run_with_secret`."""

import os
from dataclasses import dataclass, field

import torch

import milepost as mp


@dataclass(frozen=True)
class Secretive(mp.Task):
    """It fails unless its token is the one that `ACCEPTED` names, as a server would."""

    hf_token: str = field(default_factory=lambda: os.environ.get("OUR_TOKEN", ""))
    services: dict = field(default_factory=dict)
    tokenizer: str = "bert-base-2024"
    max_tokens: int = 512
    lr: float = 0.01

    def build_model(self):
        return torch.nn.Linear(2, 1)

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.lr, momentum=0.5)

    def build_data(self, split):
        if self.hf_token[::-1] != os.environ["ACCEPTED"]:
            raise RuntimeError(f"The server refuses {self.hf_token} today")
        return mp.Loader(torch.ones(32, 2), 8)

    def loss(self, model, batch):
        return model(batch).square().mean()


def accept(monkeypatch, token):
    """Reversed, since a variable that held the token would be found."""
    monkeypatch.setenv("ACCEPTED", token[::-1])


experiment = mp.Experiment(Secretive(), steps=2)
