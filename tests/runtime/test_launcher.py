"""Ranks end with their launcher, and nothing else ends with its parent."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support import ROOT, saved_steps
from tests.waiting import wait_until

# It imports no torch. Each line on its input is answered, which shows that it still runs.
RANK = """
import os, signal, sys, time
from milepost.runtime import launcher, signals

def serve():
    print(os.getpid(), len(launcher.end_with_launcher()), flush=True)
    for line in sys.stdin:
        time.sleep(5 * launcher._POLL_SECONDS)
        print("here", len(heard.sigterm_times), flush=True)

heard = signals.Signals()
if "late" in sys.argv:
    print(os.getpid(), flush=True)
    input()
if "catching" in sys.argv:
    with heard.caught():
        serve()
else:
    serve()
"""
# Starts its arguments as torchrun starts a rank, from a thread that then ends.
LAUNCHER = """
import os, subprocess, sys, threading, time
variables = os.environ | {"TORCHELASTIC_ERROR_FILE": str(os.getpid())}
options = {"env": variables, "start_new_session": True}
threading.Thread(target=subprocess.Popen, args=[sys.argv[1:]], kwargs=options).start()
time.sleep(3600)
"""
OWN_LOOP = """
import sys, time, milepost as mp
with mp.Checkpointer(sys.argv[1]) as saver:
    saver.save(1, {"plain": {"step": 1}}).result()
    time.sleep(3600)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Wrappers are found in /proc.")


def rank(*arguments):
    return [sys.executable, "-c", RANK, *arguments]


def wrapped(command):
    return ["sh", "-c", f"{shlex.join(command)}; true"]


def launched(command):
    return [sys.executable, "-c", LAUNCHER, *command]


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def running(command, **variables):
    """Yields the process, and a list for its descendants. All are ended afterwards."""
    pipe, descendants = subprocess.PIPE, []
    options = {"cwd": ROOT, "env": os.environ | variables, "text": True}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, **options) as process:
        try:
            yield process, descendants
        finally:
            if process.poll() is None:
                descendants += psutil.Process(process.pid).children(recursive=True)
            for one in (process, *descendants):
                with suppress(psutil.NoSuchProcess):
                    one.kill()


def kill(process, descendants):
    descendants += psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()


def ask(process):
    print(file=process.stdin, flush=True)
    return process.stdout.readline()


@pytest.mark.parametrize("command", [rank(), wrapped(rank()), wrapped(wrapped(rank()))])
def test_a_rank_outlives_its_launchers_thread_but_not_its_launcher(command):
    with running(launched(command)) as (launcher, descendants):
        launcher.stdout.readline()
        assert ask(launcher) == "here 0\n"
        kill(launcher, descendants)
        wait_until(lambda: all(map(has_ended, descendants)))


def test_a_rank_that_sits_out_sigterm_is_killed():
    command = launched(rank("catching"))
    with running(command, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="0") as (launcher, descendants):
        launcher.stdout.readline()
        kill(launcher, descendants)
        wait_until(lambda: all(map(has_ended, descendants)))


def test_a_rank_whose_wrapper_dies_of_the_same_sigterm_is_left_to_save():
    command = launched(wrapped(rank("catching")))
    with running(command, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="3600") as (launcher, descendants):
        saving = psutil.Process(int(launcher.stdout.readline().split()[0]))
        descendants.append(saving)
        saving.terminate()
        assert ask(launcher) == "here 1\n"
        saving.parent().terminate()
        assert [ask(launcher), ask(launcher)] == ["here 1\n"] * 2


def test_a_rank_whose_launcher_was_killed_while_it_started_does_not_begin(capfd):
    with running(launched(rank("late"))) as (launcher, descendants):
        orphan = psutil.Process(int(launcher.stdout.readline()))
        kill(launcher, descendants)
        if orphan.ppid() != 1:
            pytest.skip("Another process than init takes in orphans here.")
        assert ask(launcher) == ""
    assert "has been killed" in capfd.readouterr().err


@pytest.mark.parametrize("detach", ["nohup", "setsid --wait"])
def test_a_rank_that_was_started_by_hand_outlives_its_shell(detach):
    by_hand = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "a"}
    with running(wrapped([*detach.split(), *rank()]), **by_hand) as (shell, descendants):
        assert shell.stdout.readline().split()[1] == "0"
        kill(shell, descendants)
        assert ask(shell) == "here 0\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [["tests.torchrun", "--nproc-per-node=1"], ["accelerate.commands.launch", "--cpu"]],
    ids=["torchrun", "accelerate"],
)
def test_an_own_loop_ends_with_its_launcher(tmp_path, launcher):
    (script := tmp_path / "loop.py").write_text(OWN_LOOP)
    command = [sys.executable, "-m", *launcher, script, tmp_path / "run"]
    with running(command, HF_HOME=str(tmp_path)) as (process, descendants):
        wait_until(lambda: process.poll() or list(tmp_path.glob("run/ckpt-*/manifest.json")))
        kill(process, descendants)
        wait_until(lambda: all(map(has_ended, descendants)))


@pytest.mark.slow
def test_an_experiments_ranks_save_and_end_once_torchrun_is_killed(tmp_path):
    command = [sys.executable, "-m", "tests.torchrun", "--nproc-per-node=2", "-m", "milepost"]
    command += ["train", "tests.tasks:regress", tmp_path, "--steps=100000000"]
    command += ["--save.steps=100000000", "--log.every_steps=1"]
    log = tmp_path / "train/metrics.jsonl"
    with running(command, GLOO_SOCKET_IFNAME="lo") as (torchrun, descendants):
        wait_until(lambda: log.exists() and log.stat().st_size)
        kill(torchrun, descendants)
        wait_until(lambda: all(map(has_ended, descendants)))
    assert saved_steps(tmp_path)[-1] > 0
