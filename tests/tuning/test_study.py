import json
import shlex
from statistics import median

import pytest

from milepost.tuning.space import parse_space
from milepost.tuning.study import Study
from milepost.tuning.study_directory import StudyDirectory, TrialRecord
from milepost.tuning.study_plan import make_plan
from tests.support import command, differences, saved_steps
from tests.tuning.support import HEIGHT, in_place, optuna_study, trials_of, tune

pytestmark = pytest.mark.usefixtures("jobs_in_process")


def states(study):
    return [trial.state for trial in trials_of(study)]


def test_every_kind_of_value_reaches_its_trials_run(study):
    space = [
        *("task.lr=log:1e-4:1e-2", "task.height=float:-2:-1", "task.width=int:4:12:4"),
        *("task.count=logint:8:16", "task.shape=choice:[1,2],[3]", "clip_norm=choice:none,0.5"),
    ]
    assert tune(study, 3, "--search", *space, "--search", "task.norm=choice:true,false") == 0
    for trial in optuna_study(study).trials:
        used = json.loads((study / f"trial-000{trial.number}/run.json").read_text())["params"]
        assert 1e-4 <= used["task.lr"] == trial.params["task.lr"] <= 1e-2
        assert -2 <= used["task.height"] == trial.params["task.height"] <= -1
        assert used["task.width"] in (4, 8, 12)
        assert used["task.count"] in range(8, 17)
        assert used["task.shape"] == json.loads(trial.params["task.shape"])
        assert used["clip_norm"] == {"none": None, "0.5": 0.5}[trial.params["clip_norm"]]
        assert used["task.norm"] is (trial.params["task.norm"] == "true")
    assert states(study) == ["complete"] * 3


@pytest.mark.parametrize(("mode", "pick"), [("min", min), ("max", max)])
def test_the_printed_command_reruns_the_best_trial_bit_for_bit(tmp_path, capsys, mode, pick):
    study, file = tmp_path / "a study", tmp_path / "more.yaml"
    file.write_text("task.batch: 3\ntask.lr: 1")
    line = ["--search", "task.lr=log:1e-3:1e-1", "task.height=float:-2:-1", "--mode", mode]
    assert tune(study, 3, *line, "--params", file, "--task.norm", "--steps", 6) == 0
    best = pick(trials_of(study), key=lambda trial: trial.value)
    assert optuna_study(study).best_trial.number == best.number
    output = capsys.readouterr().out
    assert f"\n{best.number} * " in output
    program, *arguments = shlex.split(output.splitlines()[-1])
    assert (program, arguments[0]) == ("milepost", "run")
    assert command("train", *arguments[1:]) == 0
    assert differences(arguments[2], study / f"trial-000{best.number}") == []


@pytest.mark.usefixtures("in_order")
@pytest.mark.parametrize(
    ("options", "state", "last_step"),
    [
        ([], "pruned", 2),
        (["--prune-after", 5], "pruned", 6),
        (["--prune-after", 8], "complete", 8),
        (["--no-prune"], "complete", 8),
    ],
)
def test_a_trial_worse_than_the_median_is_pruned(study, options, state, last_step):
    assert tune(study, 5, "--search", "task.height=choice:1,3,5,4,2", *HEIGHT, *options) == 0
    assert states(study) == ["complete"] * 3 + [state, "complete"]
    assert saved_steps(study / "trial-0003")[-1] == last_step
    assert optuna_study(study).trials[3].state.name == state.upper()


@pytest.mark.usefixtures("in_order")
def test_divergence_or_lack_of_memory_ends_a_trial_as_infeasible_and_the_study_goes_on(study):
    assert tune(study, 3, "--search", "task.trouble=choice:nan,memory,none") == 0
    assert states(study) == ["infeasible", "infeasible", "complete"]
    assert "diverged" in trials_of(study)[0].reason
    assert "MemoryError" in trials_of(study)[1].reason
    assert optuna_study(study).best_trial.number == 2


@pytest.mark.usefixtures("in_order")
def test_values_that_only_fit_in_some_combinations_are_searched(study):
    assert tune(study, 2, "--search", "task.parts=choice:3,5", "task.width=choice:10,15") == 0
    assert states(study) == ["infeasible", "complete"]
    assert "multiple of parts" in trials_of(study)[0].reason


@pytest.mark.slow
def test_past_its_random_start_the_sampler_closes_in_on_the_best_values(study):
    plan = make_plan(in_place, parse_space(["task.height=float:0:1", "task.lr=log:0.1:1"]), 40)
    shared, distances = Study(plan, StudyDirectory(study)), []
    while shared.add_trial():
        number = len(distances)
        distances.append(abs(float(shared.draw(number)["task.height"]) - 0.8))
        shared.end(TrialRecord(number, state="complete", value=distances[-1]))
    assert median(distances[-20:]) < median(distances[:10]) / 2


def test_a_study_with_no_complete_trial_fails(study, capsys):
    assert tune(study, 1, "--search", "seed=int:0:9", "--task.trouble", "nan") == 1
    assert "No trial" in capsys.readouterr().err


@pytest.mark.usefixtures("in_order")
def test_a_crash_stops_the_worker_and_keeps_the_trial_unless_it_is_to_be_skipped(study, capsys):
    line = ["--search", "task.trouble=choice:bug,none"]
    assert tune(study, 2, *line) == 1
    assert "--skip-failed" in capsys.readouterr().err
    assert states(study) == ["failed"]
    assert tune(study, 2, *line, "--skip-failed") == 0
    assert states(study) == ["skipped", "complete"]


def test_status_takes_a_study(study, capsys):
    tune(study, 2, "--search", "task.height=float:1:2", *HEIGHT)
    ending = capsys.readouterr().out
    assert command("status", study) == 0
    assert ending.startswith(capsys.readouterr().out)
    assert command("status", study, "--json", "--watch") == 0
    facts = json.loads(capsys.readouterr().out)
    heights = [float(trial["params"]["task.height"]) for trial in facts["trials"]]
    assert [trial["value"] for trial in facts["trials"]] == pytest.approx(heights)
    assert (facts["state"], facts["best"]) == ("finished", heights.index(min(heights)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("specs", "size"),
    [
        (["task.norm=choice:true,false"], 2),
        (["task.norm=choice:true,false", "task.width=int:4:12:4", "task.count=logint:8:10"], 18),
    ],
)
def test_no_trial_repeats_while_a_choice_is_untried(tmp_path, specs, size):
    study = Study(make_plan(in_place, parse_space(specs), size + 1), StudyDirectory(tmp_path))
    drawn = []
    while study.add_trial():
        number = len(drawn)
        drawn.append(tuple(study.draw(number).values()))
        assert tuple(study.draw(number).values()) == drawn[-1]
        if number % 3:  # Some are still running when the next is drawn.
            study.end(TrialRecord(number, {}, state="complete", value=float(number)))
    assert (len(set(drawn[:size])), len(drawn)) == (size, size + 1)
