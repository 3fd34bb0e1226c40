"""The faults. Each takes the running job and a random generator, and says what it did.

One whose harm wouldn't show at the job's end looks for it itself, and tells `job.fail`.
"""

import os
import re
import resource
import shutil
import signal
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

import milepost as mp
from milepost.storage import locate
from tests.chaos.job import experiment


def kill(job, chance):
    name, processes = _victims(job, chance)
    _send(processes, signal.SIGKILL)
    return f"SIGKILL to {name}"


def stop_signal(job, chance):
    name, processes = _victims(job, chance)
    number = chance.choice([signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
    _send(processes, number)
    return f"{number.name} to {name}"


def pause(job, chance):
    name, processes = _victims(job, chance)
    _send(processes, signal.SIGSTOP)
    seconds = _last_a_while(job, chance)
    _send(processes, signal.SIGCONT)
    return f"{name} paused for {seconds}"


def hang(job, chance):
    how, rank = chance.choice(["holding", "waiting"]), chance.randrange(2)
    order = job.orders / f"hang-{how}-{rank}"
    order.touch()
    job.wait_until(lambda: not order.exists(), "the hang")
    return f"rank {rank} hangs, {'with' if how == 'holding' else 'without'} the GIL"


def full_disk(job, chance):
    room = chance.choice([0, 1000, 100_000])
    for loop in job.on_the_machine:
        loop.limit_files(room)
    seconds = _last_a_while(job, chance)
    for loop in job.on_the_machine:
        loop.limit_files(resource.RLIM_INFINITY)
    return f"no file can grow beyond {room} bytes for {seconds}"


def wiped_disk(job, chance):
    with _switched_off(job.on_the_machine):
        shutil.rmtree(job.local, ignore_errors=True)
    return "the machine is lost, with its disk"


def outage(job, chance):
    job.network.state = state = chance.choice(["broken", "silent"])
    seconds = _last_a_while(job, chance)
    job.network.state = "up"
    return f"the network to the bucket is {state} for {seconds}"


def flipped_byte(job, chance):
    """In the newest checkpoint, after which the job is made to resume from that side."""
    job.wait_for_progress()  # So that the checkpoint before it is a whole one.
    is_local = chance.random() < 0.5
    with _switched_off(job.on_the_machine):
        if not is_local:
            shutil.rmtree(job.local)
        folder = mp.checkpoints(f"{job.local if is_local else job.mirror}/train")[-1].path
        folder = locate(folder)
        names = [n for n in folder.names() if n.endswith((".safetensors", "manifest.json"))]
        file = folder / chance.choice(names)
        data = bytearray(file.read())
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        if is_local:
            file.path.write_bytes(data)  # In place, so that files which share it are hit too.
        else:
            file.write(bytes(data))
    side = "on the disk, and a kill" if is_local else "in the mirror, and a lost disk"
    return f"a flipped bit in {folder.name}/{file.name} {side}"


def late_scorer(job, chance):
    """It falls further behind than retention keeps whole, and must still score every checkpoint."""
    side = chance.randrange(2)
    run, name = (job.local, "eval_test") if side == 0 else (job.mirror, "eval_dev")
    job.wait_for_progress()
    first, owed = job.mirrored_step(), set()
    job.wait_until(lambda: max(scored_steps(run, name), default=0) > first, "a score")

    def is_far_behind():
        owed.update(step for step in _saves(run) if step > first)
        return len(owed) >= _LATE_CHECKPOINTS

    def has_caught_up():
        waiting = owed & _saves(run).keys()
        return waiting <= scored_steps(run, name)

    with _switched_off([job.evaluators[side]]):
        job.slow_down(0.1)
        job.wait_until(is_far_behind, "a backlog")
    job.slow_down(1.5)
    job.wait_until(has_caught_up, "the late scores")
    if lost := sorted(owed - scored_steps(run, name)):
        job.fail(f"{run} has deleted steps {lost} before {name} scored them.")
    return f"{name} is {len(owed)} checkpoints late"


def rot(job, chance):
    """A bit flips in a file that checkpoints share, and the size and the time stay as they were.

    Once each of the two copies has been offered to a milestone, nothing may be damaged any more.
    """

    def shared_files():
        files = job.local.glob(f"train/ckpt-{max(_saves(job.local), default=0):08}/*.safetensors")
        with suppress(FileNotFoundError):
            return [file for file in files if file.stat().st_nlink > 1]

    job.wait_for_progress()
    # A flipped byte may have left damage that nothing has come across.
    damaged_before = _damaged_steps(job.local, 0)
    file = chance.choice(job.wait_until(shared_files, "a shared file"))
    with file.open("r+b", buffering=0) as stream:
        before = os.fstat(stream.fileno())
        at = chance.randrange(before.st_size)
        os.pwrite(stream.fileno(), bytes([os.pread(stream.fileno(), 1, at)[0] ^ 1]), at)
        os.utime(stream.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
    step = max(_saves(job.local))
    last = step + 2 * experiment.keep.every_steps + 2 * experiment.save.steps
    job.slow_down(0.2)
    job.wait_until(lambda: job.mirrored_step() >= last, "two milestones")
    job.slow_down(1.5)
    for run, first in ((job.local, 0), (job.mirror, step)):
        if damaged := sorted(_damaged_steps(run, first) - damaged_before):
            job.fail(f"{run} has damaged steps {damaged} after the rot at step {step}.")
    return f"rot in {file.parent.name}/{file.name}, which has {before.st_nlink} names"


def stale_disk(job, chance):
    """The machine leaves with steps that it hasn't sent, and returns after the run has gone on."""
    job.wait_for_progress()
    job.network.state = "broken"
    ahead = job.mirrored_step() + 4 * experiment.save.steps
    # The trainer may not get that far, since it can't start on an empty disk without its mirror.
    deadline = time.monotonic() + 60
    job.wait_until(
        lambda: max(_saves(job.local), default=0) >= ahead or time.monotonic() > deadline,
        "unsent steps",
    )
    is_direct = chance.random() < 0.5
    with _switched_off(job.on_the_machine):
        sent = job.mirrored_step()
        unsent = {save for step, save in _saves(job.local).items() if step > sent}
        job.network.state = "up"
        stand_in = job.train_elsewhere(in_the_mirror=is_direct)
        try:
            job.wait_for_progress()
        finally:
            stand_in.end()
        finished = _saves(job.mirror)
    # The last one may have arrived just as the network came back.
    unsent, overwritten = unsent.difference(finished.values()), set()

    def has_gone_on():
        now = _saves(job.mirror)
        overwritten.update(step for step, save in finished.items() if now.get(step, save) != save)
        overwritten.update(step for step, save in now.items() if save in unsent)
        return max(now) > max(ahead, *finished)

    job.wait_until(has_gone_on, "a checkpoint from the returned disk")
    if overwritten:
        job.fail(f"A stale disk has sent its own history, as steps {sorted(overwritten)}.")
    where = "directly in the mirror" if is_direct else "on another machine"
    return f"a stale disk returns, after the run has gone on {where}"


_LATE_CHECKPOINTS = 34
"""Even without the milestones and the newest, that is more than the 20 that stay whole."""

FAULTS = {
    fault.__name__: fault
    for fault in (
        *(kill, stop_signal, pause, hang, full_disk, wiped_disk, outage, flipped_byte),
        *(late_scorer, rot, stale_disk),
    )
}
EXTRA_STEPS = {"late_scorer": 250, "rot": 80, "stale_disk": 50}
"""For the faults that need more of the run than others do."""


def scored_steps(run, name):
    files = (re.fullmatch(r"score-(\d+)\.txt", file) for file in locate(f"{run}/{name}").names())
    return {int(file[1]) for file in files if file}


def _saves(run):
    """The id of each step's save."""
    return {found.step: found.save_id for found in mp.checkpoints(f"{run}/train")}


def _damaged_steps(run, first):
    damaged = set()
    for checkpoint in mp.checkpoints(f"{run}/train"):
        try:
            if checkpoint.step >= first:
                checkpoint.verify()
        except mp.DamagedError:
            damaged.add(checkpoint.step)
        except mp.VanishedError:
            pass
    return damaged & _saves(run).keys()


@contextmanager
def _switched_off(loops):
    with ExitStack() as stack:
        for loop in loops:
            stack.enter_context(loop.switched_off)
            loop.kill()
        yield


def _victims(job, chance):
    """Names and picks some of the job's processes, once there are any such."""
    trainer = job.trainer.processes
    groups = {
        "a rank": lambda: _ranks(trainer())[-1:],
        "the first rank": lambda: _ranks(trainer())[:1],
        "torchrun": lambda: [p for p in trainer() if "tests.torchrun" in _line(p)],
        "torchrun and its ranks": trainer,
        "the evaluators": lambda: [p for loop in job.evaluators for p in loop.processes()],
    }
    name = chance.choice(list(groups))
    return name, job.wait_until(groups[name], name)


def _ranks(processes):
    return [p for p in processes if "train" in _line(p) and "tests.torchrun" not in _line(p)]


def _line(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def _send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _last_a_while(job, chance):
    """Shorter or longer than the heartbeat's expiry and the stall time-out."""
    time.sleep(seconds := chance.uniform(0.5, 1.5 * job.stall_seconds))
    return f"{seconds:.1f} s"
