import json
import os
import signal
import subprocess
import sys
import time

import pytest

from milepost.launch import spawning
from milepost.runtime.signals import Signals
from tests.support import ROOT

TELLING = """
import atexit, json, os, random, sys
import numpy, torch
import milepost as mp
from tests.tasks import Regress

sys.stdout.reconfigure(encoding="utf-8")
facts = {
    "cache": os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", os.path.abspath("cache")),
    "started_with": sys.orig_argv[-1],
    "parent": os.getppid(),
    "has_own_session": os.getsid(0) == os.getpid(),
    "threads": torch.get_num_threads(),
    "draws": [random.random(), numpy.random.rand(), torch.rand(()).item()],
}
if "job_main" in " ".join(sys.orig_argv):
    atexit.register(print, "Facts:", json.dumps(facts))

experiment = mp.Experiment(Regress(), 2)
"""
TUNE = "tune", "--trials", "2", "--search", "task.lr=log:1e-3:1e-1"


def facts_of_jobs(folder, command, *options):
    (folder / "telling.py").write_text(TELLING)
    line = [sys.executable, "-m", "milepost", command, "telling.py", "run", *options]
    with subprocess.Popen(line, cwd=folder, text=True, stdout=subprocess.PIPE) as manager:
        lines = manager.stdout.read().splitlines()
    assert manager.returncode == 0
    jobs = [json.loads(line[6:]) for line in lines if line.startswith("Facts:")]
    assert all(job["parent"] == manager.pid and job["has_own_session"] for job in jobs)
    return jobs


@pytest.fixture(autouse=True)
def _finding_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)


def test_the_command_forks_its_trainer_from_a_process_that_it_starts_early(tmp_path):
    [trainer] = facts_of_jobs(tmp_path, "run", "--jobs", "trainer")
    assert (trainer["started_with"], trainer["cache"]) == (spawning.SERVE, str(tmp_path / "cache"))


def test_each_job_of_a_study_is_forked_with_its_own_threads_and_random_numbers(tmp_path):
    jobs = facts_of_jobs(tmp_path, *TUNE, "--threads", str(many := os.cpu_count()))
    assert [job["started_with"] for job in jobs] == [spawning.SERVE] * 4
    assert sorted(job["threads"] for job in jobs)[:2] == [1, 1]
    assert many == 1 or max(job["threads"] for job in jobs) > 1
    assert len({draw for job in jobs for draw in job["draws"]}) == 12


def test_imports_that_leave_a_file_open_as_a_driver_does_are_not_forked(tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("driver = open('/dev/zero')")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    [trainer] = facts_of_jobs(tmp_path, "run", "--jobs", "trainer")
    assert trainer["started_with"] == "milepost.launch.job_main"


def test_the_servers_imports_ask_no_accelerator_for_anything():
    code = """
import torch
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = lambda: exit(3)
from milepost.launch import job_main
job_main.fork_server.serve = list
job_main._serve()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def surroundings_of(job, threads):
    process, board, _ = spawning.spawn(job, threads)
    with open(f"/proc/{process.pid}/environ") as file:
        variables = dict(one.partition("=")[::2] for one in file.read().split("\0"))
    folder = os.readlink(f"/proc/{process.pid}/cwd")
    with board, process.stdout, process.stderr:
        process.close()
        assert (process.wait(), process.stderr.read()) == (1, b"")
    return type(process).__name__, folder, variables["OMP_NUM_THREADS"], variables.get("SET_LATER")


def test_a_job_is_forked_only_from_a_server_that_was_started_as_it_would_be(tmp_path, monkeypatch):
    here = os.getcwd()
    with spawning.forking_jobs(1):
        assert surroundings_of("eval_dev", 1) == ("ForkedProcess", here, "1", None)
        assert surroundings_of("eval_dev", 2) == ("ChildProcess", here, "2", None)
        monkeypatch.setenv("SET_LATER", "yes")  # As an experiment's module may set one.
        assert surroundings_of("trainer", 1) == ("ForkedProcess", here, "1", "yes")
        monkeypatch.chdir(tmp_path)
        assert surroundings_of("trainer", 1) == ("ForkedProcess", str(tmp_path), "1", "yes")


def test_a_killed_server_costs_neither_a_running_job_nor_a_later_one():
    with spawning.forking_jobs(1):
        process, board, _ = spawning.spawn("trainer", 1)
        server = spawning._active[0].server_for("trainer", 1)._process
        server.kill()
        assert surroundings_of("trainer", 1)[0] == "ChildProcess"
    with board, process.stdout, process.stderr:
        assert process.poll() is None
        process.send_signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        process.close()


def test_a_stop_signal_ends_the_wait_for_a_server_that_hangs():
    with spawning.forking_jobs(1), Signals().caught():
        server = spawning._active[0].server_for("trainer", 1)._process
        server.send_signal(signal.SIGSTOP)
        signal.raise_signal(signal.SIGTERM)
        assert surroundings_of("trainer", 1)[0] == "ChildProcess"
        assert server.returncode == -signal.SIGKILL


@pytest.mark.parametrize("for_many_runs", [False, True])
def test_only_a_single_runs_first_trainer_counts_the_servers_start_as_its_own(for_many_runs):
    are_earlier = []
    with spawning.forking_jobs(1, for_many_runs=for_many_runs):
        for _ in range(2):
            now = time.time()
            process, board, started = spawning.spawn("trainer", 1)
            are_earlier.append(started < now)
            with board, process.stdout, process.stderr:
                process.close()
                process.wait()
    assert are_earlier == [not for_many_runs, False]
