"""The runs in fixtures/data_positions_1, which commit f037703's Trainer began and then finished.

`python released.py FOLDER` kept each run's position at step 7, and the batches of all later steps.
"""

import json
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import milepost as mp

STOP, STEPS = 7, 15


class Augmented(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        noise = random.getrandbits(8) + np.random.randint(256) + int(torch.randint(256, ()))
        return 1000 * index + noise


class ShuffledInPlace:
    def __init__(self):
        self.order = list(range(10))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class Stateful:
    given = 0

    def __iter__(self):
        while self.given < 5:
            self.given += 1
            yield torch.tensor([Augmented()[self.given]])
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


DATA = {
    "shuffled": lambda: DataLoader(Augmented(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Augmented(), 2, True, generator=torch.Generator()),
    "workers": lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=1),
    "own sampler": lambda: DataLoader(Augmented(), 2, sampler=ShuffledInPlace()),
    "generator": lambda: (batch for batch in DataLoader(Augmented(), 2, shuffle=True)),
    "stateful": Stateful,
    "loader": lambda: mp.Loader(Augmented(), 2, shuffle=True),
}
SEEN = []


@dataclass(frozen=True)
class Recording(mp.Task):
    kind: str

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.1)

    def build_data(self, split):
        return DATA[self.kind]()

    def loss(self, model, batch):
        SEEN.append(batch.tolist())
        return model(torch.ones(1)).sum()


if __name__ == "__main__":
    positions, batches = {}, {}
    for kind in DATA:
        with tempfile.TemporaryDirectory() as run:
            with mp.Trainer(mp.Experiment(Recording(kind), STEPS), run) as trainer:
                trainer.train(STOP)
            positions[kind] = mp.checkpoints(f"{run}/train")[-1].load("data")["data"]
            with mp.Trainer(mp.Experiment(Recording(kind), STEPS), run) as trainer:
                trainer.train()
        batches[kind] = SEEN[STOP - STEPS :]
    with mp.Checkpointer(sys.argv[1]) as saver:
        saver.save(STOP, positions)
    Path(sys.argv[1], "batches.json").write_text(json.dumps(batches) + "\n")
