"""Kills a writer at random moments, and flips random bytes, on a real disk. Run by `make soak`."""

import argparse
import logging
import os
import random
import signal
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import milepost as mp
from tests.checkpoint.support import flip, litter_in

KEEP = mp.Keep(last=2)
START = torch.arange(2_200_000, dtype=torch.float32)
"""A little over one chunk. Steps add 1, which float32 does exactly at this size."""
TEACHER_STEPS = 7
"""The teacher is shared between saves, and changes through `.data` after this many steps."""


class Counting(torch.optim.Optimizer):
    """Makes the whole state a known function of the step."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["count"] = torch.zeros(5000)

    @torch.no_grad()
    def step(self):
        for parameter, slots in self.state.items():
            parameter += 1
            slots["count"] += 1


def new_state():
    model = nn.ParameterList([START.clone()])
    frozen = {
        "base": nn.ParameterList([-START]),
        "teacher": nn.ParameterList([START[:200_000].clone()]),
    }
    state = {"model": model, "optimizer": Counting(model.parameters()), "progress": {"step": 0}}
    return state | {name: part.requires_grad_(False) for name, part in frozen.items()}


def take_step(state):
    state["optimizer"].step()
    state["progress"]["step"] += 1
    if state["progress"]["step"] % TEACHER_STEPS == 0:
        state["teacher"][0].data += 1
    return state["progress"]["step"]


def require_state_of(step, state):
    (weights,), (base,), (teacher,) = state["model"], state["base"], state["teacher"]
    counts = state["optimizer"].state[weights]["count"]
    right = torch.equal(weights, START + step) and bool((counts == step).all())
    right &= torch.equal(base, -START)
    right &= torch.equal(teacher, START[: len(teacher)] + step // TEACHER_STEPS)
    assert right and state["progress"] == {"step": step}, f"Step {step} was misread."


def blank_state():
    state = new_state()
    state["base"][0].zero_()
    return state


def files_of(checkpoint):
    return {file.stat().st_ino for file in checkpoint.path.glob("*.safetensors")}


def train_until_killed(directory, acknowledgements, chance):
    def acknowledge(future):
        os.write(acknowledgements, b"%d\n" % future.result().step)

    state, overlap = new_state(), chance.choice(["none", "optimizer", "all"])
    os.write(acknowledgements, b"\n")
    memory = chance.choice([None, 1])
    with mp.Checkpointer(directory, keep=KEEP, overlap=overlap, memory=memory) as saver:
        step = saver.resume(state)
        while True:
            if chance.random() < 0.8:  # Otherwise the step is saved again.
                step = take_step(state)
            saver.save(step, state).add_done_callback(acknowledge)


def kill_a_writer(directory, chance, patience):
    """The steps that it acknowledged."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            train_until_killed(directory, writing, chance)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        pipe.readline()
        time.sleep(chance.uniform(0, patience))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -9, "The writer failed."
        return [int(line) for line in pipe]


def soak_kills(directory, rounds, chance):
    tally, newest, patience = Counter(), 0, 0.1
    for _ in range(rounds):
        acknowledged = kill_a_writer(directory, random.Random(chance.random()), patience)
        # Aims at about two saves a round on any disk, so that kills land in every phase.
        patience *= 1.1 if len(acknowledged) < 2 else 0.9
        newest = max([newest, *acknowledged])
        listed = mp.checkpoints(directory)
        assert newest <= (listed[-1].step if listed else 0), f"Step {newest} was lost."
        for checkpoint in listed:
            checkpoint.restore(state := blank_state())
            require_state_of(checkpoint.step, state)
        if len(listed) > 1:
            assert not files_of(listed[-1]) & files_of(listed[-2]), "The newest two share a file."
            shares = listed[-1].new_bytes < listed[-1].nbytes
            tally["kills after which the newest checkpoint shared a file"] += shares
        tally["acknowledged saves"] += len(acknowledged)
        tally["kills that left a save or a deletion half done"] += any(
            path.startswith("ckpt-") for path in litter_in(directory)
        )
        if chance.random() < 0.5:  # Otherwise the next victim clears up, and may die doing it.
            mp.Checkpointer(directory).close()
            assert litter_in(directory) == []
    return tally


def soak_flips(directory, rounds, chance):
    state, tally, warnings = new_state(), Counter(), []
    with mp.Checkpointer(directory) as saver:
        for _ in range(3):  # The third shares files with the first.
            newest = saver.save(take_step(state), state).result().path
    shared = {f.name for f in mp.Checkpoint(newest).manifest.files.values() if f.sharing}
    handler = logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("milepost").addHandler(handler)
    for _ in range(rounds):
        file = chance.choice(sorted(newest.iterdir()))
        size = file.stat().st_size
        offset = chance.randrange(chance.choice([size, size, min(size, 4096)]))
        is_shared = file.name in shared
        flip(file, offset, bits := chance.randrange(1, 256))
        warnings.clear()
        with mp.Checkpointer(directory) as saver:
            step = saver.resume(state := blank_state())
        assert warnings and file.name in warnings[0], f"Byte {offset} of {file} went unnoticed."
        assert step == (3 if is_shared else 2), "A shared file is repaired, and no other can be."
        require_state_of(step, state)
        if not is_shared:
            (aside,) = directory.glob("damaged-*")
            aside.rename(newest)
            flip(file, offset, bits)
        region = "headers" if offset < 4096 else "tensor data"
        tally[f"in {'the manifest' if file.suffix == '.json' else region}"] += 1
        tally["of these, in a shared file"] += is_shared
    for checkpoint in mp.checkpoints(directory):
        checkpoint.verify()
    mp.Checkpoint(newest).restore(state)
    require_state_of(3, state)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--directory", help="a folder on the disk to try; by default a temporary one"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads wouldn't survive a fork.
    for name, soak in (("SIGKILLs", soak_kills), ("byte flips", soak_flips)):
        with tempfile.TemporaryDirectory(dir=options.directory) as directory:
            with mp.Checkpointer(Path(directory, "imports")) as saver:  # Once, not in each child.
                saver.save(0, new_state()).result().load()
            started = time.monotonic()
            tally = soak(Path(directory, "ckpts"), options.rounds, random.Random(options.seed))
        seconds = time.monotonic() - started
        print(f"{options.rounds:,} {name} in {seconds:.0f} s: none lost, none misread.")
        for what, count in sorted(tally.items()):
            print(f"  {count:,} {what}", flush=True)


if __name__ == "__main__":
    main()
