"""Teaches a policy to balance gymnasium's CartPole, in a loop of its own.

    python examples/reinforce.py runs/cartpole

Kill it anywhere, and the same command resumes in the middle of the same episode.
"""

import argparse
from collections import deque

import gymnasium
import torch
from torch import nn

import milepost as mp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory")
parser.add_argument("--steps", type=int, default=30_000, help="How many actions to take.")
options = parser.parse_args()

torch.manual_seed(0)
env = gymnasium.make("CartPole-v1")
policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
# What lasts from one step to the next lies in a dict, which a resume can fill.
episode = {"observation": env.reset(seed=0)[0], "seen": [], "actions": []}
lengths = deque(maxlen=20)


def learn():
    """Makes each action likelier by how long the pole stood after it."""
    seen, actions = torch.tensor(episode["seen"]), torch.tensor(episode["actions"])
    returns = (1 - 0.99 ** torch.arange(len(actions), 0, -1)) / 0.01
    surprise = nn.functional.cross_entropy(policy(seen), actions, reduction="none")
    optimizer.zero_grad()
    (surprise * (returns - returns.mean())).mean().backward()
    optimizer.step()


state = {"model": policy, "optimizer": optimizer, "env": env}
state |= {"episode": episode, "lengths": lengths}
with mp.Checkpointer(options.directory, every=mp.Every(steps=1000)) as saver:
    for step in range(saver.resume(state) + 1, options.steps + 1):
        with torch.no_grad():
            chances = policy(torch.tensor(episode["observation"])).softmax(0)
        action = chances.multinomial(1).item()
        episode["seen"].append(episode["observation"].tolist())
        episode["actions"].append(action)
        episode["observation"], _, has_fallen, is_over, _ = env.step(action)
        if has_fallen or is_over:
            learn()
            lengths.append(len(episode["actions"]))
            episode |= {"observation": env.reset()[0], "seen": [], "actions": []}
        saver.maybe_save(step, state)

print(f"The last episodes took {sum(lengths) / len(lengths):.1f} steps on average.")
