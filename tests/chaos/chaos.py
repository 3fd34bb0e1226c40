"""Puts a 2-rank job with a mirror through random faults, and compares it with an undisturbed one.

Run by `make chaos`, beside the S3 server that MILEPOST_TEST_S3_ENDPOINT names.
"""

import argparse
import json
import logging
import os
import random
import shutil
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import botocore.session

import milepost as mp
from milepost.checkpoint import newest_first
from milepost.storage import locate
from tests.chaos.cluster import CommandLoop, Network
from tests.chaos.faults import EXTRA_STEPS, FAULTS, scored_steps
from tests.chaos.job import ORDERS_VARIABLE, experiment
from tests.s3.with_seaweedfs import KEY, SECRET
from tests.support import command, saved_steps, scalars, score_in

STEPS_PER_FAULT = 45
PATIENCE_SECONDS = 600
ON_TWO_RANKS = ["-m", "tests.torchrun", "--nproc-per-node=2", "-m"]
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "GLOO_SOCKET_IFNAME": "lo",
    "MILEPOST_HEARTBEAT_SECONDS": "1,6",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "1",  # A full disk would leave cut ones in the source tree.
    "no_proxy": "127.0.0.1",
}


class Job:
    """A trainer, with one evaluator on its machine, and one elsewhere that follows the mirror."""

    def __init__(self, folder, steps, endpoint, stall_seconds):
        self.local, self.orders = folder / "run", folder / "orders"
        self.mirror = f"s3://chaos/{uuid.uuid4().hex}"
        self.stall_seconds = stall_seconds
        self.network = Network(int(endpoint.rpartition(":")[2]))
        self.orders.mkdir()
        self.slow_down(0.4)
        environment = os.environ | {
            "AWS_ENDPOINT_URL": self.network.url,
            ORDERS_VARIABLE: str(self.orders),
        }
        self.failures = []
        self._folder, self._steps, self._environment = folder, steps, environment
        self.trainer = self._train(self.local, self.mirror, "trainer.log")
        self.evaluators = [
            CommandLoop(scoring(place, split), environment, folder / f"eval_{split}.log")
            for place, split in ((self.local, "test"), (self.mirror, "dev"))
        ]
        self.on_the_machine = [self.trainer, self.evaluators[0]]
        self.loops = [self.trainer, *self.evaluators]

    def train_elsewhere(self, *, in_the_mirror):
        """Starts a second trainer, which the caller must end."""
        if in_the_mirror:
            return self._train(self.mirror, "none", "elsewhere.log")
        shutil.rmtree(self._folder / "elsewhere", ignore_errors=True)
        return self._train(self._folder / "elsewhere", self.mirror, "elsewhere.log")

    def _train(self, run, mirror, log):
        options = ["--mirror", mirror, "--stall-timeout", self.stall_seconds]
        line = [*training(run, self._steps), *options]
        return CommandLoop(line, self._environment, self._folder / log)

    def fail(self, text):
        """The run goes on, since it takes an hour, and fails at its end."""
        print(f"FAILED: {text}", flush=True)
        self.failures.append(text)

    def slow_down(self, seconds):
        """Each step then takes that long."""
        self._step_seconds = seconds
        self._order_pace(seconds)

    def _order_pace(self, seconds):
        for order in self.orders.glob("slow-*"):
            order.unlink()
        (self.orders / f"slow-{seconds}").touch()

    def mirrored_step(self):
        newest = next(newest_first(locate(self.mirror) / "train"), None)
        return newest.step if newest else -1

    def wait_for_progress(self):
        """Until the mirror has got two more checkpoints."""
        for _ in range(2):
            step = self.mirrored_step()
            self.wait_until(lambda step=step: self.mirrored_step() > step, "a new checkpoint")

    def wait_until(self, condition, what):
        def is_met():
            if self.trainer.has_finished:
                sys.exit(f"The trainer exited with 0 before {what}.")
            # On a slow machine, the job would use up its steps while the mirror crawls behind.
            saved = [int(path.name[5:]) for path in self.local.glob("train/ckpt-*")]
            is_ahead = max(saved, default=0) > self.mirrored_step() + 2 * experiment.save.steps
            self._order_pace(2 if is_ahead else self._step_seconds)
            return condition()

        result = wait_until(is_met, what)
        self._order_pace(self._step_seconds)
        return result


def training(run, steps):
    return [*ON_TWO_RANKS, "milepost", "train", "tests.chaos.job:experiment", run, "--steps", steps]


def scoring(run, split):
    return ["-m", "milepost", "eval", run, "--split", split, "--all"]


def wait_until(condition, what, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"The job is stuck: {seconds} s went by without {what}.")
        time.sleep(0.3)
    return result


def finish(loops, steps):
    seconds = PATIENCE_SECONDS + steps
    wait_until(lambda: all(loop.has_finished for loop in loops), "its end", seconds)


def train_undisturbed(folder, steps, scored):
    """Keeps and scores every checkpoint, and has one at each step that the other run scored."""
    run = folder / "undisturbed"
    extra_steps = [step for step in scored if step % experiment.save.steps]
    lines = [
        [*ON_TWO_RANKS, "tests.chaos.undisturbed", run, steps, *extra_steps],
        scoring(run, "dev"),
        scoring(run, "test"),
    ]
    for line in lines:
        loop = CommandLoop(line, os.environ, folder / "undisturbed.log")
        try:
            wait_until(lambda loop=loop: loop.has_finished or loop.starts > 1, "its end", 3600)
        finally:
            loop.end()
        assert loop.has_finished, f"The undisturbed run failed. See {loop.log}."
    return run


def deal(kinds, count, chance):
    """Deals the faults like cards, so that a short run has each kind too."""
    dealt = []
    while len(dealt) < count:
        dealt += chance.sample(kinds, len(kinds))
    return dealt[:count]


def steps_for(kinds):
    return sum(STEPS_PER_FAULT + EXTRA_STEPS.get(kind, 0) for kind in kinds)


def disturb(job, kinds, chance):
    job.wait_for_progress()
    for number, kind in enumerate(kinds, 1):
        # On a slow machine, the job mustn't run out of steps before it has had all its faults.
        job.slow_down(0.4 if job.mirrored_step() < steps_for(kinds[: number - 1]) + 20 else 1.5)
        did = FAULTS[kind](job, chance)
        print(f"{time.strftime('%T')} {number:3}. step {job.mirrored_step()}: {did}", flush=True)
        if chance.random() < 0.3:  # The next fault meets a job that is still recovering.
            time.sleep(chance.uniform(0, 5))
        else:
            job.wait_for_progress()
    job.slow_down(0)


def copy_tree(source, target):
    if names := source.names():
        target.mkdir()
        for name in names:
            copy_tree(source / name, target / name)
    elif source.name.startswith(("score-", "events.", "processed")):
        target.write_bytes(source.read())


def logged_losses(run):
    rows = map(json.loads, locate(f"{run}/train/metrics.jsonl").read_log().splitlines())
    return [(row["step"], row["loss"]) for row in rows]


def check_scores(run, expected, name, steps, scratch):
    """Each score is the undisturbed one, and stands once in the list and in TensorBoard."""
    copy_tree(locate(f"{run}/{name}"), scratch)
    files = sorted(scratch.glob("score-*.txt"))
    scored = [int(file.stem.removeprefix("score-")) for file in files]
    for file in files:
        assert score_in(file) == score_in(expected / name / file.name), f"{run}: {file.name}"
    unscored = sorted(set(saved_steps(run)) - set(scored))
    assert not unscored, f"{run}/{name} lacks the scores of steps {unscored}."
    assert scored[-1] == steps, f"{run}/{name} lacks the last step's score."
    assert sorted(step for step, _ in scalars(scratch)["loss"]) == scored, f"{run}/{name}: events"
    listed = locate(f"{run}/{name}/processed_ckpts.txt").read_log().splitlines()
    assert len(set(listed)) == len(listed), f"{run}/{name} lists a checkpoint twice."
    return len(scored)


def check_end(run, expected, steps):
    last = f"train/ckpt-{steps:08}"
    assert command("diff", f"{run}/{last}", expected / last) == 0, f"{run} ends elsewhere."


def check_log(run, expected):
    rows, wanted = logged_losses(run), logged_losses(expected)
    differing = sorted({step for step, _ in set(rows) ^ set(wanted)})
    assert rows == wanted, f"{run} has another log. These steps differ: {differing}"


def check_best(run, expected):
    steps = scored_steps(run, "eval_dev")
    scored = [c for c in mp.checkpoints(expected / "train") if c.step in steps]
    best = min(scored, key=lambda checkpoint: checkpoint.scores["eval_dev/loss"])
    assert best.step in saved_steps(run), f"The best checkpoint, {best.step}, is gone."


def check(job, expected, steps, folder):
    """Makes every check, since a run takes an hour. Returns the number of scores."""
    checks = [
        *(partial(check_end, run, expected, steps) for run in (job.local, job.mirror)),
        *(partial(check_log, run, expected) for run in (job.local, job.mirror)),
        partial(check_scores, job.local, expected, "eval_test", steps, folder / "near-scores"),
        partial(check_scores, job.mirror, expected, "eval_dev", steps, folder / "far-scores"),
        partial(check_best, job.mirror, expected),
    ]
    scores, failures = 0, job.failures
    for one in checks:
        try:
            scores += one() or 0
        except Exception as failure:
            failures.append(repr(failure))
    if failures:
        sys.exit("\n".join(failures))
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--kinds", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--stall-seconds", type=float, default=8)
    parser.add_argument("--directory", type=Path, help="where the runs and their logs stay")
    options = parser.parse_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    endpoint = os.environ["MILEPOST_TEST_S3_ENDPOINT"]
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT, AWS_ENDPOINT_URL=endpoint)
    client = botocore.session.Session().create_client("s3")
    if "chaos" not in [bucket["Name"] for bucket in client.list_buckets().get("Buckets", [])]:
        client.create_bucket(Bucket="chaos")
    folder = options.directory or Path(tempfile.mkdtemp(prefix="chaos-"))
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(options.seed)
    kinds = deal(options.kinds, options.faults, chance)
    steps, started = steps_for(kinds) + 2 * STEPS_PER_FAULT, time.monotonic()
    print(f"Seed {options.seed}. The runs and their logs are in {folder}.", flush=True)
    with ExitStack() as stack:
        job = Job(folder, steps, endpoint, options.stall_seconds)
        for loop in job.loops:
            stack.callback(loop.end)
        disturb(job, kinds, chance)
        finish(job.loops, steps)
    scored = scored_steps(job.local, "eval_test") | scored_steps(job.mirror, "eval_dev")
    scores = check(job, train_undisturbed(folder, steps, scored), steps, folder)
    print(
        f"{options.faults} faults and {job.trainer.starts} starts of the trainer, in "
        f"{time.monotonic() - started:.0f} s: step {steps} and the log are bit for bit those of "
        f"an undisturbed run, and so are {scores} scores, each there once."
    )


if __name__ == "__main__":
    main()
