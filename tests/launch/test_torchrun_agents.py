"""A job on two machines, each of which is a torchrun agent on loopback."""

import shutil
from dataclasses import replace

import pytest

from tests.ranks import run_ranks
from tests.support import differences, train
from tests.tasks import regress
from tests.torchrun import agents


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_restarts_heal_a_job_whose_agents_keep_their_store(tmp_path, rendezvous):
    run_ranks(2, train, regress, tmp_path / "straight")
    (fate := tmp_path / "6.SIGKILL.1").touch()
    job = ["--max-restarts=3", "-m", "milepost", "train", "tests.tasks:regress", tmp_path / "run"]
    environments = [{"FATE": str(tmp_path)}] * 2
    with agents(job, tmp_path, rendezvous=rendezvous, environments=environments) as started:
        codes = [agent.wait(timeout=600) for agent in started]
    logs = "".join(log.read_text() for log in sorted(tmp_path.glob("agent-*.log")))
    assert codes == [0, 0], logs
    assert not fate.exists() and "Resuming" in logs
    assert differences(tmp_path / "straight", tmp_path / "run") == []


def test_two_machines_with_a_disk_each_lose_both_and_go_on_from_the_mirror(tmp_path):
    run_ranks(2, train, replace(regress, parallel="fsdp", ema_decay=0.9), tmp_path / "straight")
    options = ["--parallel", "fsdp", "--mirror", tmp_path / "far"]
    environments = [{"FATE": str(tmp_path)}] * 2

    def start(*more):
        def job(number):
            line = ["train", "tests.tasks:regress", tmp_path / f"node{number}", *options, *more]
            return ["-m", "milepost", *line]

        with agents(job, tmp_path, environments=environments) as started:
            return [agent.wait(timeout=600) for agent in started]

    (tmp_path / "6.SIGTERM.1").touch()
    assert start("--ema-decay", 0.9) == [1, 1]
    for number in range(2):
        shutil.rmtree(tmp_path / f"node{number}")
    assert start() == [0, 0], (tmp_path / "agent-1.log").read_text()
    assert "from step 6" in (tmp_path / "agent-0.log").read_text()
    assert differences(tmp_path / "straight", tmp_path / "far") == []
