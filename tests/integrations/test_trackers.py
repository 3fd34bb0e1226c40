"""The real clients: wandb offline or at a port of ours, and MLflow on a local database."""

import json
import logging
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass, replace

import pytest

import milepost as mp
from milepost.run.directory import RunDirectory
from milepost.run.metrics_log import read_metrics
from milepost.run.scores import ScoreHistory
from milepost.storage import locate
from milepost.trackers import supervisor
from milepost.trackers.sending import follow
from milepost.trackers.wandb_run import read_records
from tests.integrations.wandb_server import WandbServer
from tests.support import ROOT, Crash, command, differences, spawn, train, train_until_crash
from tests.tasks import Regress, regress
from tests.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.filterwarnings("ignore")

BOTH = ("wandb", "mlflow")


@pytest.fixture(scope="module", autouse=True)
def _nothing_leaves_this_machine(tmp_path_factory):
    home = tmp_path_factory.mktemp("clients")
    variables = {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_AGENT_HINT": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_VIEWER": "true",
        "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": os.environ["WANDB_BASE_URL"],
        "WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "0.1",
        **{f"WANDB_{kind}_DIR": str(home) for kind in ("CACHE", "CONFIG", "DATA")},
        supervisor.TIMEOUT_VARIABLE: str(PATIENCE),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        mlflow_client().search_experiments()  # Makes the tables.
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()


def logging_to(*names, experiment=regress, **changes):
    return replace(experiment, log=mp.Logging(experiment.log.every_steps, to=names), **changes)


def send(run, *names):
    """One pass of each follower, in this process, which has the clients imported already."""
    ended = threading.Event()
    ended.set()
    for name in names or BOTH:
        follow(RunDirectory(run), name, ended)


def notes(run, tracker):
    return locate(run / f"trackers/{tracker}.json").read_record() or {}


def mlflow_client():
    import mlflow

    return mlflow.MlflowClient()


def mlflow_run(run):
    return mlflow_client().get_run(notes(run, "mlflow")["run_id"])


def wandb_files(run):
    return sorted(
        run.glob(f"trackers/wandb/offline-run-*/run-{notes(run, 'wandb').get('id')}.wandb")
    )


def wandb_records(run, kind):
    records = (record for file in wandb_files(run) for record in read_records(file))
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def curve(run, tracker, name):
    """Each (step, value) that the tracker holds, repeats and all."""
    if tracker == "wandb":
        rows = [as_dict(history.item) for history in wandb_records(run, "history")]
        return sorted((row["step"], row[name]) for row in rows if name in row)
    identity = notes(run, "mlflow").get("run_id")
    points = mlflow_client().get_metric_history(identity, name) if identity else []
    return sorted((point.step, point.value) for point in points)


def assert_complete(run, *trackers):
    directory = RunDirectory(run)
    losses = [(row["step"], row["loss"]) for row in read_metrics(directory.train)]
    scores = sorted(ScoreHistory(directory.sidecar("eval_dev")).of("loss").items())
    assert losses
    for tracker in trackers or BOTH:
        assert curve(run, tracker, "train/loss") == losses
        assert curve(run, tracker, "eval_dev/loss") == scores


def port_that(behaviour):
    """One that is down refuses. One that hangs lets a client connect, and never answers."""
    port = socket.socket()
    port.bind(("127.0.0.1", 0))
    if behaviour == "hangs":
        port.listen(64)
    return port


def test_a_killed_run_goes_on_in_the_same_tracker_runs_with_its_sidecars_scores(tmp_path):
    run, line = tmp_path / "run", ["tests.tasks:regress", tmp_path / "run"]
    (tmp_path / "11.SIGKILL").touch()
    environment = os.environ | {"FATE": str(tmp_path)}
    killed = spawn("train", *line, "--log.to", "wandb,mlflow", env=environment)
    assert killed.wait() == -signal.SIGKILL
    wait_until(lambda: all(notes(run, tracker).get("closed") for tracker in BOTH))
    assert_complete(run)
    assert mlflow_run(run).info.status == "KILLED"
    first = mlflow_run(run).info.run_id
    assert command("run", *line, "--jobs", "trainer,eval_dev") == 0
    assert_complete(run)
    assert curve(run, "wandb", "eval_dev/loss")[-1][0] == 12
    found = mlflow_run(run)
    assert (found.info.run_id, found.info.run_name, found.info.status) == (first, "run", "FINISHED")
    assert {record.run_id for record in wandb_records(run, "run")} == {notes(run, "wandb")["id"]}
    assert not wandb_records(run, "stats")


def test_under_torchrun_one_rank_sends(tmp_path):
    launch = [sys.executable, "-m", "tests.torchrun", "--nproc-per-node", "2", "-m", "milepost"]
    line = [*launch, "train", "tests.tasks:regress", tmp_path, "--log.to", "wandb"]
    subprocess.run(line, cwd=ROOT, check=True)
    assert_complete(tmp_path, "wandb")
    assert len(wandb_files(tmp_path)) == 1


def test_a_trainer_in_python_sends_as_it_goes_and_a_later_sidecar_adds_its_scores(tmp_path):
    train(regress, tmp_path, 4)
    experiment = logging_to("wandb")
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train(4)
        wait_until(lambda: len(curve(tmp_path, "wandb", "train/loss")) == 4)
        trainer.train()
    mp.RunnerManager(experiment, tmp_path).run("eval_dev", once=True)
    assert curve(tmp_path, "wandb", "eval_dev/loss")
    assert_complete(tmp_path, "wandb")


def test_scores_that_come_late_and_out_of_order_are_drawn_at_their_own_steps(tmp_path):
    experiment = replace(regress, keep=mp.Keep(last=None))
    train(experiment, tmp_path)
    for step in (12, 4):
        checkpoint = tmp_path / f"train/ckpt-{step:08d}"
        mp.RunnerManager(experiment, tmp_path).run("eval_dev", checkpoint=checkpoint)
        send(tmp_path)
    assert_complete(tmp_path)
    assert [history.step.num for history in wandb_records(tmp_path, "history")] == [*range(8)]
    axes = {metric.glob_name: metric.step_metric for metric in wandb_records(tmp_path, "metric")}
    assert axes["*"] == "step"
    send(tmp_path)
    assert len(wandb_files(tmp_path)) == 2


def test_parameters_follow_a_resume_that_changes_them(tmp_path):
    for steps in (2, 4):
        train(replace(regress, steps=steps), tmp_path)
        send(tmp_path)
    found = mlflow_run(tmp_path).data
    assert (found.params["steps"], found.tags["changed.steps"]) == ("2", "4")
    assert [as_dict(c.update)["steps"] for c in wandb_records(tmp_path, "config")] == [2, 4]


def test_no_tracker_gets_a_number_that_a_roll_back_then_changes(tmp_path):
    experiment = mp.Experiment(
        Regress(count=64, shuffle=False, poison=(27,)),
        10,
        save=mp.Every(steps=2),
        log=mp.Logging(1),
        eval=mp.Evaluation(every_steps=1),
        divergence=mp.Divergence(rollbacks=1, skip_steps=3),
    )
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train(6)
        before = [row["loss"] for row in read_metrics(RunDirectory(tmp_path).train)]
        send(tmp_path)
        assert [step for step, _ in curve(tmp_path, "mlflow", "train/loss")] == [1, 2, 3]
        trainer.train()
    send(tmp_path)
    assert_complete(tmp_path)
    assert curve(tmp_path, "mlflow", "train/loss")[4][1] != before[4]


def test_a_follower_that_is_killed_midway_repeats_and_loses_nothing(tmp_path, monkeypatch):
    import mlflow

    def fail(*_, **__):
        raise Crash

    train(replace(regress, log=mp.Logging(1), steps=120), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, "set_tag", fail)  # The rows are in, and uncounted.
        send(tmp_path)
    (file,) = wandb_files(tmp_path)
    os.truncate(file, file.stat().st_size * 2 // 3)  # As a kill leaves it.
    assert file.stat().st_size > 32768 and 0 < len(curve(tmp_path, "wandb", "train/loss")) < 120
    for tracker in BOTH:  # And neither has noted how far it got.
        kept = {key: notes(tmp_path, tracker)[key] for key in ("id", "started_over")}
        (tmp_path / f"trackers/{tracker}.json").write_text(json.dumps(kept))
    send(tmp_path)
    assert_complete(tmp_path)
    tag = f"tags.`milepost.id` = '{notes(tmp_path, 'mlflow')['id']}'"
    assert len(mlflow_client().search_runs(["0"], tag)) == 1


def test_a_run_that_starts_over_gets_a_new_tracker_run(tmp_path):
    train_until_crash(regress, tmp_path, 3)
    send(tmp_path, "mlflow")
    first = mlflow_run(tmp_path)
    train(replace(regress, task=replace(regress.task, lr=0.5)), tmp_path)
    send(tmp_path, "mlflow")
    assert_complete(tmp_path, "mlflow")
    assert (first.info.status, mlflow_run(tmp_path).data.params["task.lr"]) == ("FAILED", "0.5")


def test_steps_redone_with_other_parameters_get_a_new_tracker_run(tmp_path, caplog, monkeypatch):
    train_until_crash(regress, tmp_path, 7)
    send(tmp_path, "mlflow")
    monkeypatch.setenv(supervisor.TIMEOUT_VARIABLE, "0")
    changed = logging_to("wandb", task=replace(regress.task, lr=0.5))
    train(changed, tmp_path, allow_change=["task.lr"])
    assert "Steps 5 to 6 are redone" in caplog.text
    monkeypatch.delenv(supervisor.TIMEOUT_VARIABLE)
    send(tmp_path, "mlflow")
    assert_complete(tmp_path, "mlflow")


def test_odd_names_and_values_hold_nothing_up(tmp_path):
    @dataclass(frozen=True)
    class Odd(Regress):
        source: str = "s3://name:secret@bucket/" + "x" * 7000

        def loss(self, model, batch):
            odd = {"top@5%": 1.0, "a//b": 2.0, "undefined": math.nan, "huge": math.inf}
            return mp.Output(super().loss(model, batch).loss, odd)

    train(mp.Experiment(Odd(), 1), tmp_path)
    send(tmp_path)
    assert_complete(tmp_path)
    found = mlflow_run(tmp_path).data
    assert found.metrics["train/top_5_"] == 1 and math.isnan(found.metrics["train/undefined"])
    assert found.params["task.source"].startswith("s3://bucket/x")


@pytest.mark.parametrize("behaviour", ["is down", "hangs"])
def test_a_tracker_that_fails_touches_nothing_and_catches_up_later(
    tmp_path, behaviour, monkeypatch, caplog
):
    train(regress, tmp_path / "alone")
    run, clients = tmp_path / "tracked", []
    with port_that(behaviour) as port, monkeypatch.context() as patch:
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        online = {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": url}
        for name, value in (online | {"MLFLOW_TRACKING_URI": url}).items():
            patch.setenv(name, value)
        patch.setenv(supervisor.TIMEOUT_VARIABLE, "1")
        with mp.Trainer(logging_to(*BOTH), run) as trainer:
            trainer.train(4)
            if behaviour == "hangs":
                port.settimeout(PATIENCE)
                clients = [port.accept()[0] for _ in BOTH]
            else:
                wait_until(lambda: "Sending to mlflow fails" in caplog.text)
            trainer.train()
    for client in clients:
        client.close()
    assert differences(tmp_path / "alone", run) == []
    assert caplog.text.count("he same command sends the rest") == 2
    send(run)
    assert_complete(run)


def test_a_follower_does_not_import_torch():
    program = "import sys, milepost.trackers.sending; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_missing_client_is_refused_before_anything_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    for name in ("run", "train"):
        assert command(name, "tests.tasks:regress", tmp_path / "run", "--log.to", "mlflow") == 2
        assert 'pip install ".[mlflow]"' in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("to", ["wandb", ("tensorboard",), None])
def test_only_the_names_of_trackers_are_taken(to):
    with pytest.raises(mp.UsageError, match="wandb"):
        mp.Logging(to=to)


def test_a_released_run_takes_a_tracker_on_and_sends_its_past_too(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run_1", tmp_path / "run")
    assert command("train", "tests.run_1:experiment", run, "--steps", 9, "--log.to", "wandb") == 0
    assert_complete(run, "wandb")
    assert command("train", "tests.run_1:experiment", run, "--steps", 10, "--log.to", "[]") == 0
    assert curve(run, "wandb", "train/loss")[-1][0] == 9


def test_wandb_online_goes_on_from_what_its_server_has_after_a_stall(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "milepost")
    with WandbServer() as server:
        online = {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": server.url}
        for name, value in online.items():
            monkeypatch.setenv(name, value)
        train(logging_to("wandb"), tmp_path, 4)
        server.is_taking = False
        with monkeypatch.context() as patch:
            patch.setenv(supervisor.TIMEOUT_VARIABLE, "2")
            with mp.Trainer(logging_to("wandb"), tmp_path) as trainer:
                trainer.train()
                wait_until(lambda: caplog.text.count("Sending to wandb: ") == 2)
        assert "isn't waited for any longer" in caplog.text
        server.is_taking = True
        train(logging_to("wandb"), tmp_path)
    assert [row["step"] for row in server.rows] == [2, 4, 6, 8, 10, 12]
