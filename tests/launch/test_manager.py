import gc
import os
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.run.directory import RunDirectory
from milepost.run.job_status import job_names, read_status
from tests.support import ROOT, command, exit_code, fork, saved_steps, scalars
from tests.tasks import LeNet, Regress, lenet, meet_fate
from tests.waiting import wait_until


class Recording(mp.Trial):
    def __init__(self, stop_at=None, **changes):
        self.calls, self.stop_at, self.changes = [], stop_at, changes

    def override(self, experiment):
        return replace(experiment, task=replace(experiment.task, **self.changes))

    def should_stop(self):
        return self._note("should_stop")

    def report_train(self, step, metrics):
        return self._note("report_train", step, metrics)

    def report_eval(self, step, metrics, checkpoint):
        return self._note("report_eval", step, metrics, checkpoint)

    def report_done(self, infeasible, reason):
        self._note("report_done", infeasible, reason)

    def of(self, name):
        return [call[1:] for call in self.calls if call[0] == name]

    def _note(self, *call):
        self.calls.append(call)
        return call[0] == self.stop_at


def read_statuses(run):
    return {job: read_status(run, job) for job in job_names(run)}


def states(run):
    return {job: status["state"] for job, status in read_statuses(RunDirectory(run)).items()}


@pytest.mark.slow
def test_all_jobs_run_at_once_with_the_trials_overrides_and_leave_their_files(tmp_path):
    trial = Recording(classes=3, filters=((2, 5),), schedule_start=7)
    experiment = replace(lenet, reporting_job="decoder_dev")
    mp.RunnerManager(experiment, tmp_path, trial=trial).start()
    assert states(tmp_path) == dict.fromkeys(
        ["controller", "decoder_dev", "eval_dev", "trainer"], "finished"
    )
    assert saved_steps(tmp_path) == [0, 2]
    for file in [
        "control/params.txt",
        "train/trainer_params.txt",
        "eval_dev/params.txt",
        "decoder_dev/params.txt",
    ]:
        lines = set((tmp_path / file).read_text().splitlines())
        assert {"task.classes : 3", "task.filters : [[2, 5]]", "task.schedule_start : 7"} < lines
    for file in [
        "run.json",
        "control/train.graph.txt",
        "train/metrics.jsonl",
        "decoder_dev/decoder_out_00000002.jsonl",
    ]:
        assert (tmp_path / file).stat().st_size
    assert [step for step, _ in scalars(tmp_path / "eval_dev")["log_pplx"]] == [0, 2]
    assert [step for step, _ in trial.of("report_train")] == [2]
    step, metrics, checkpoint = trial.of("report_eval")[-1]
    assert (step, checkpoint.step, "accuracy" in metrics) == (2, 2, True)
    assert trial.calls[-1] == ("report_done", False, "")


def test_training_reports_its_steps_and_only_the_reporting_job_its_scores(tmp_path):
    trial = Recording()
    manager = mp.RunnerManager(replace(lenet, reporting_job="decoder_dev"), tmp_path, trial=trial)
    manager.run("trainer")
    assert trial.of("should_stop") and trial.of("report_train")
    manager.run("eval_dev")
    assert (tmp_path / "eval_dev/score-00000002.txt").exists() and not trial.of("report_eval")
    manager.run("decoder_dev")
    assert [call[0] for call in trial.of("report_eval")] == [2]


@pytest.mark.parametrize(("stop_at", "last_step"), [("should_stop", 0), ("report_train", 3)])
def test_a_trial_stops_the_training_for_good(tmp_path, stop_at, last_step):
    experiment = mp.Experiment(Regress(), 50, log=mp.Logging(3))
    mp.RunnerManager(experiment, tmp_path, trial=Recording(stop_at)).run("trainer")
    mp.RunnerManager(experiment, tmp_path).run("trainer")
    assert saved_steps(tmp_path)[-1] == last_step


@pytest.mark.slow
def test_a_true_report_of_a_score_stops_a_trainer_in_another_process(tmp_path):
    trial = Recording("report_eval")
    mp.RunnerManager(mp.Experiment(Regress(), 10**9), tmp_path, trial=trial).start(
        ["trainer", "eval_dev"]
    )
    assert trial.calls[-1] == ("report_done", False, "its trial was stopped")


@pytest.mark.parametrize("failure", ["diverged", "allocate"])
def test_divergence_and_running_out_of_memory_are_reported_as_infeasible(tmp_path, failure):
    trial = Recording(**({"poison": (0,)} if failure == "diverged" else {"width": 1 << 50}))
    mp.RunnerManager(mp.Experiment(Regress(), 9), tmp_path, trial=trial).run("trainer")
    ((infeasible, reason),) = trial.of("report_done")
    assert infeasible and failure in reason


@dataclass(frozen=True)
class Unscorable(Regress):
    def evaluate(self, model, batch):
        raise KeyError("no such column")


@pytest.mark.slow
def test_when_one_job_fails_the_trainer_saves_and_that_error_is_raised(tmp_path):
    manager = mp.RunnerManager(
        mp.Experiment(Unscorable(), 10**9, save=mp.Every(steps=10**9)), tmp_path
    )
    with pytest.raises(
        mp.MilepostError, match="eval_dev failed: KeyError: 'no such column'"
    ) as caught:
        manager.start(["trainer", "eval_dev"])
    assert ", in evaluate\n" in caught.value.__notes__[0]
    assert states(tmp_path) == {"eval_dev": "failed", "trainer": "stopped"}
    assert saved_steps(tmp_path)[-1] == read_statuses(RunDirectory(tmp_path))["trainer"]["step"]


@dataclass(frozen=True)
class Dawdling(Regress):
    """Its evaluator gets no further until the trainer has finished."""

    run: str = ""

    def evaluate(self, model, batch):
        wait_until(lambda: states(self.run).get("trainer") == "finished")
        return self.loss(model, batch)


@pytest.mark.slow
def test_a_slow_evaluator_scores_all_20_under_keep_last_1_and_then_they_go(tmp_path):
    experiment = mp.Experiment(
        Dawdling(run=str(tmp_path)), 19, save=mp.Every(steps=1), keep=mp.Keep(last=1)
    )
    mp.RunnerManager(experiment, tmp_path).start(["trainer", "eval_dev"])
    assert [step for step, _ in scalars(tmp_path / "eval_dev")["loss"]] == list(range(20))
    assert saved_steps(tmp_path) == [19]


def niceness_of_session():
    return int(Path("/proc/self/autogroup").read_text().split()[-1])


@dataclass(frozen=True)
class Noting(Regress):
    """Each job notes its niceness, its session's, and whether its garbage collector runs."""

    notes: str = ""

    def build_model(self):
        session = niceness_of_session()
        Path(self.notes, str(os.getpid())).write_text(f"{os.nice(0)} {session} {gc.isenabled()}")
        return super().build_model()

    def on_step(self, result):
        wait_until(lambda: len(os.listdir(self.notes)) == 3)


needs_autogroups = pytest.mark.skipif(
    not os.path.exists("/proc/self/autogroup"), reason="There are no autogroups."
)


@pytest.mark.slow
@needs_autogroups
def test_the_other_jobs_give_way_to_the_trainer_though_each_has_its_own_session(tmp_path):
    run, notes = RunDirectory(tmp_path / "run"), tmp_path / "notes"
    notes.mkdir()
    mp.RunnerManager(mp.Experiment(Noting(notes=str(notes)), 1), run.root).start()
    noted = {job: (notes / str(s["pid"])).read_text() for job, s in read_statuses(run).items()}
    lower = min(19, os.nice(0) + 10)
    assert noted == {
        "trainer": f"{os.nice(0)} 0 True",
        **dict.fromkeys(["controller", "eval_dev"], f"{lower} {lower} True"),
    }


@dataclass(frozen=True)
class Starved(Regress):
    """Its evaluator gets no further while its session gives way."""

    normal: int = 0

    def evaluate(self, model, batch):
        wait_until(lambda: niceness_of_session() == self.normal)
        meet_fate("evaluation")
        return self.loss(model, batch)


@pytest.mark.slow
@needs_autogroups
def test_a_sidecar_stops_giving_way_once_training_has_ended_also_after_a_restart(
    tmp_path, monkeypatch
):
    (fate := tmp_path / "evaluation.SIGKILL").touch()
    monkeypatch.setenv("FATE", str(tmp_path))
    experiment = mp.Experiment(Starved(normal=max(0, os.nice(0))), 2, save=mp.Every(steps=1))
    mp.RunnerManager(experiment, tmp_path / "run").start(["trainer", "eval_dev"], restarts=1)
    assert not fate.exists()
    assert [step for step, _ in scalars(tmp_path / "run/eval_dev")["loss"]] == [0, 1, 2]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_jobs_never_outlive_their_manager(tmp_path, number, code):
    line = ["run", "tests.tasks:regress", tmp_path, "--steps", 10**9, "--save.steps", 10**9]
    manager = fork(command, *line, "--jobs", "trainer,eval_dev")

    def statuses():
        return read_statuses(RunDirectory(tmp_path))

    wait_until(lambda: len(statuses()) == 2 and statuses()["trainer"].get("step"))
    assert command(*line) == 1  # A second start is turned away.
    os.kill(manager.pid, number)
    assert exit_code(manager) == code
    wait_until(lambda: all(has_ended(status["pid"]) for status in statuses().values()))
    assert states(tmp_path)["trainer"] == ("dead" if code < 0 else "stopped")
    assert (saved_steps(tmp_path)[-1] > 0) == (code > 0)


def test_an_unknown_job_lists_the_known_ones(tmp_path):
    with pytest.raises(
        mp.UsageError, match="controller, trainer, eval_<split> and decoder_<split>"
    ):
        mp.RunnerManager(lenet, tmp_path / "run").start(["evaler"])
    assert not (tmp_path / "run").exists()


def test_an_experiment_that_others_cannot_import_works_in_this_process_only(tmp_path):
    class Local(Regress):
        pass

    manager = mp.RunnerManager(mp.Experiment(Local(), 1), tmp_path / "run")
    with pytest.raises(mp.UsageError, match=r"can't import this experiment.*RunnerManager\.run"):
        manager.start()
    assert not (tmp_path / "run").exists()
    for job in ("trainer", "eval_dev"):
        manager.run(job)
    assert (tmp_path / "run/eval_dev/score-00000001.txt").exists()


def test_the_controller_lists_parameters_and_counts_tied_ones_once(tmp_path):
    class Tied(LeNet):
        def build_model(self):
            model = nn.Sequential(nn.Flatten(), *(nn.Linear(64, 64, bias=not n) for n in range(2)))
            model[2].weight = model[1].weight
            return model

    mp.RunnerManager(mp.Experiment(Tied(), 1), tmp_path).run("controller")
    assert [
        line.split() for line in (tmp_path / "control/model_analysis.txt").read_text().splitlines()
    ] == [
        ["name", "shape", "size"],
        ["1.weight", "[64,", "64]", "4,096"],
        ["1.bias", "[64]", "64"],
        ["2.weight", "[64,", "64]", "tied", "to", "1.weight"],
        ["total", "#params:", "4,160"],
    ]
    assert "aten.linear" in (tmp_path / "control/train.graph.txt").read_text()
    assert scalars(tmp_path / "control") == {"total_num_params": [(0, 4160)]}


def test_a_model_that_cannot_be_traced_gets_its_module_tree_and_the_reason(tmp_path):
    class Branching(Regress):
        def loss(self, model, batch):
            return model(batch["x"]).sum() if batch["x"].sum() > 0 else torch.zeros(())

    mp.RunnerManager(mp.Experiment(Branching(), 1), tmp_path).run("controller")
    text = (tmp_path / "control/train.graph.txt").read_text()
    assert text.startswith("This model can't be traced (") and "Linear(in_features=4" in text


SCRIPT = """
import sys
import milepost as mp
from tests.tasks import Regress

LENGTH = int(sys.argv[2])
experiment = mp.Experiment(mp.Progressive([mp.Stage(Regress(), LENGTH, lambda *_: None)]))
if __name__ == "__main__":
    mp.RunnerManager(experiment, sys.argv[1]).start("trainer")
"""


@pytest.mark.slow
def test_a_script_with_arguments_and_a_lambda_starts_its_jobs(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    line = [sys.executable, tmp_path / "script.py", tmp_path / "run", "3"]
    subprocess.run(line, check=True, env=dict(os.environ, PYTHONPATH=str(ROOT)))
    assert saved_steps(tmp_path / "run") == [0, 3]
