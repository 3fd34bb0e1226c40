"""Early stopping on a sidecar's scores gives the rule's own answer, whenever they come."""

import os
import shutil
import signal
from dataclasses import dataclass, replace

import pytest

import milepost as mp
from milepost.checkpoint.directory import owner
from milepost.evaluation import sidecar_stop
from milepost.run.directory import RunDirectory
from milepost.run.job_status import JobStatus, read_status
from milepost.run.metrics_log import read_metrics
from milepost.run.reading.run_status import describe_run
from milepost.run.scores import scored_steps
from milepost.storage import locate
from tests.ranks import run_ranks
from tests.support import command, differences, exit_code, fork, saved, saved_steps, train
from tests.tasks import Regress, meet_fate
from tests.tuning.support import start_here, trials_of, tune
from tests.waiting import wait_until

ENDED = ("failed", "finished")


@dataclass(frozen=True)
class Plateau(Regress):
    """Its score is level from step 10 to step 30, and improves again after that."""

    diverges_at: int | None = None
    waits_in: str | None = None
    """A run, whose trainer must have ended before anything is scored."""

    def build_model(self):
        model = super().build_model()
        model.register_buffer("taken", model[0].bias.new_zeros(()))
        return model

    def loss(self, model, batch):
        taken = getattr(model, "module", model).taken.add_(1)
        loss = super().loss(model, batch).loss
        return loss * float("nan") if taken == self.diverges_at else loss

    def evaluate(self, model, batch):
        if self.waits_in:
            run = RunDirectory(self.waits_in)
            wait_until(lambda: (read_status(run, "trainer") or {}).get("state") in ENDED)
        return {"loss": 2.0 if model.taken < 10 else 1 / 3 if model.taken <= 30 else 0.1}

    def decode(self, model, batch):
        return mp.Output(per_example={"index": batch["index"]})


plateau = mp.Experiment(
    Plateau(),
    steps=60,
    save=mp.Every(steps=10),
    keep=mp.Keep(last=1),
    early_stop=mp.EarlyStop("eval_dev/loss", window=20),
    export=mp.Exporting(best=True, every_steps=25),
)


def score(experiment, run, job="eval_dev", **options):
    mp.RunnerManager(experiment, run).run(job, **options)


def steps_in(folder):
    return [checkpoint.step for checkpoint in mp.checkpoints(folder)]


def set_aside(run):
    return sorted(mp.Checkpoint(path).step for path in run.glob("train/abandoned-*"))


def assert_ends_at_30(run):
    facts = describe_run(RunDirectory(run))
    assert saved_steps(run) == [10, 30]
    assert scored_steps(locate(run / "eval_dev")) == [0, 10, 20, 30]
    assert steps_in(run / "exported_ckpts/best") == [10]
    assert steps_in(run / "exported_ckpts") == [25, 30]
    assert [row["step"] for row in read_metrics(locate(run / "train"))] == [10, 20, 30]
    assert (facts["state"], facts["step"], facts["problems"]) == ("finished", 30, [])
    assert facts["jobs"]["trainer"]["reason"].endswith("from step 10 to step 30")


def results_in(run):
    files = [*run.glob("**/ckpt-*/*"), *run.glob("*/score-*"), *run.glob(".withdrawals/*")]
    return {file: file.stat().st_mtime_ns for file in files}


@pytest.fixture(scope="module")
def in_place(tmp_path_factory):
    run = tmp_path_factory.mktemp("in_place")
    train(replace(plateau, eval=mp.Evaluation(every_steps=10)), run)
    return run


@pytest.mark.parametrize("scored_at", [30, 34, 52, 60])
def test_a_trainer_goes_back_to_the_stop_however_far_it_has_got(tmp_path, in_place, scored_at):
    with mp.Trainer(plateau, tmp_path) as trainer:
        trainer.train(scored_at)
        wait_until(lambda: saved_steps(tmp_path)[-1] == scored_at // 10 * 10)
        score(plateau, tmp_path, once=True)
        assert "training_loss" in trainer.train()
        assert trainer.step == trainer.model.taken == 30
    score(plateau, tmp_path)
    assert_ends_at_30(tmp_path)
    assert differences(tmp_path, in_place) == []


def test_a_scorer_that_comes_last_sets_the_rest_aside_and_a_repeat_changes_nothing(
    tmp_path, in_place
):
    train(plateau, tmp_path)
    score(plateau, tmp_path)
    assert_ends_at_30(tmp_path)
    assert set_aside(tmp_path) == [40, 50, 60]
    assert differences(tmp_path, in_place) == []
    before = results_in(tmp_path)
    assert train(plateau, tmp_path) == []
    score(plateau, tmp_path)
    assert results_in(tmp_path) == before
    assert_ends_at_30(tmp_path)


def test_a_wider_window_goes_on_from_the_stop(tmp_path):
    train(plateau, tmp_path)
    score(plateau, tmp_path)
    assert train(replace(plateau, early_stop=mp.EarlyStop(window=99)), tmp_path)[0].step == 31


def test_a_scorer_far_behind_ends_the_run_at_a_checkpoint_without_its_optimizer(tmp_path):
    experiment = replace(plateau, save=mp.Every(steps=1))
    train(experiment, tmp_path)
    score(experiment, tmp_path)
    assert [(c.step, c.is_resumable) for c in saved(tmp_path)] == [(10, False), (30, False)]
    before = results_in(tmp_path)
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train()
        assert trainer.step == trainer.model.taken == 30
        with pytest.raises(mp.UsageError, match="no whole state to save"):
            trainer.save()
    assert results_in(tmp_path) == before
    with pytest.raises(mp.MilepostError, match="abandoned-ckpt"):
        train(replace(experiment, early_stop=mp.EarlyStop(window=99)), tmp_path)


def test_the_window_begins_again_where_a_checkpoint_was_deleted_unscored(tmp_path):
    train(plateau, tmp_path)
    shutil.rmtree(tmp_path / "train/ckpt-00000020")
    score(plateau, tmp_path)
    assert saved_steps(tmp_path) == [40, 60]


def test_retention_spares_the_stop_and_the_best_until_the_trainer_has_heard(tmp_path):
    def hook(result):
        if result.step == 45:
            wait_until(lambda: 40 in saved_steps(tmp_path))
            scorer = fork(command, "eval", tmp_path, "--once")
            assert exit_code(scorer) == 0
            trainer.save()  # Retention runs before the loop reads the scores.
            trainer.save()

    with mp.Trainer(plateau, tmp_path, hooks=[hook]) as trainer:
        trainer.train()
    assert saved_steps(tmp_path) == [10, 30]


def test_scores_beyond_a_gap_neither_stop_the_run_nor_rank_its_checkpoints(tmp_path):
    train(plateau, tmp_path, 50)
    for step in (0, 20, 50):
        score(plateau, tmp_path, checkpoint=step)
    assert len(train(plateau, tmp_path)) == 10
    assert steps_in(tmp_path / "exported_ckpts/best") == [0]
    score(plateau, tmp_path)
    assert_ends_at_30(tmp_path)


def test_the_window_begins_again_at_a_damaged_checkpoint_and_the_scorer_says_so(tmp_path):
    train(plateau, tmp_path)
    next(saved(tmp_path)[2].path.glob("model.*")).write_bytes(b"")
    with pytest.raises(mp.DamagedError, match="may have been the best: ckpt-00000020"):
        score(plateau, tmp_path)
    assert saved_steps(tmp_path) == [40, 60]


def test_a_checkpoint_saved_for_a_signal_does_not_move_the_stop(tmp_path):
    def interrupt(result):
        if result.step == 27:
            os.kill(os.getpid(), signal.SIGTERM)

    experiment = replace(plateau, early_stop=mp.EarlyStop(window=15))
    with (
        pytest.raises(mp.Interrupted),
        mp.Trainer(experiment, tmp_path, hooks=[interrupt]) as first,
    ):
        first.train()
    train(experiment, tmp_path)
    score(experiment, tmp_path)
    assert saved_steps(tmp_path) == [10, 30]


def test_a_rule_that_is_added_after_its_checkpoints_have_gone_sets_nothing_aside(tmp_path):
    ranked = mp.Keep(last=4, best=1, metric="eval_dev/loss")
    train(replace(plateau, early_stop=None, keep=ranked), tmp_path)
    score(replace(plateau, early_stop=None, keep=ranked), tmp_path)
    assert train(replace(plateau, keep=ranked), tmp_path) == []
    assert saved_steps(tmp_path) == [30, 40, 50, 60]


def score_until_killed(run):
    move, export = owner.set_aside, sidecar_stop.export_last
    owner.set_aside = lambda folder, prefix: meet_fate(folder.name) or move(folder, prefix)
    sidecar_stop.export_last = lambda *arguments: meet_fate("export") or export(*arguments)
    score(plateau, run)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["ckpt-00000050", "export"])
@pytest.mark.parametrize("first", [train, score])
def test_either_job_completes_a_setting_aside_that_a_kill_has_cut_short(tmp_path, moment, first):
    train(plateau, run := tmp_path / "run")
    (tmp_path / f"{moment}.SIGKILL").touch()
    assert exit_code(fork(score_until_killed, run, FATE=tmp_path)) == -signal.SIGKILL
    first(plateau, run)
    score(plateau, run)
    assert_ends_at_30(run)
    assert set_aside(run) == [40, 50, 60]


@pytest.mark.parametrize("side", ["near", "far"])
def test_the_mirror_ends_at_the_stop_too_whichever_side_is_scored(tmp_path, side):
    near, far = tmp_path / "near", tmp_path / "far"
    experiment = replace(plateau, mirror=far)
    train(experiment, near)
    score(experiment, tmp_path / side)
    assert_ends_at_30(far)
    assert set_aside(far) == [40, 50, 60]
    for _ in ("with the old disk", "with a new one"):
        assert train(experiment, near) == []
        assert saved_steps(near)[-1] == saved_steps(far)[-1] == 30
        assert steps_in(near / "exported_ckpts/best") == [10]
        shutil.rmtree(near)


def test_a_scorer_of_the_mirror_waits_for_the_checkpoints_that_come_late(tmp_path):
    near, far, late = tmp_path / "near", tmp_path / "far", tmp_path / "late"
    experiment = replace(plateau, mirror=far)
    train(experiment, near, 55)
    (far / "train/ckpt-00000010").rename(late)
    score(experiment, far, once=True)
    assert scored_steps(locate(far / "eval_dev")) == [0]
    late.rename(far / "train/ckpt-00000010")
    score(experiment, far, once=True)
    assert scored_steps(locate(far / "eval_dev")) == [0, 10, 20, 30]


def test_a_decoder_of_the_newest_waits_for_a_running_scorer_and_takes_the_stop(tmp_path):
    train(plateau, tmp_path)
    with JobStatus(RunDirectory(tmp_path), "eval_dev"):
        decoder = fork(command, "decode", tmp_path)
        wait_until((tmp_path / "decoder_dev/score-00000060.txt").exists)
        score(plateau, tmp_path)
    assert exit_code(decoder) == 0
    assert scored_steps(locate(tmp_path / "decoder_dev")) == [30]


@pytest.mark.slow
def test_a_divergence_after_the_stop_does_not_fail_a_run_with_a_late_scorer(tmp_path):
    experiment = replace(plateau, task=Plateau(diverges_at=45, waits_in=str(tmp_path)))
    mp.RunnerManager(experiment, tmp_path).start(["trainer", "eval_dev"])
    assert_ends_at_30(tmp_path)


def last_step_of(experiment, run):
    with mp.Trainer(experiment, run) as trainer:
        trainer.train()
        return trainer.step


@pytest.mark.slow
def test_all_ranks_go_back_together(tmp_path):
    run_ranks(2, train, plateau, tmp_path, 50)
    score(plateau, tmp_path, once=True)
    assert run_ranks(2, last_step_of, plateau, tmp_path) == [30, 30]
    assert set_aside(tmp_path) == [40, 50]


def test_a_trainer_far_ahead_goes_back_to_a_slim_stop_and_a_new_disk_finds_it(tmp_path):
    near, far = tmp_path / "near", tmp_path / "far"
    experiment = replace(plateau, keep=mp.Keep(last=1, resumable=1), mirror=far)
    with mp.Trainer(experiment, near) as trainer:
        trainer.train(55)
        trainer.save()
        score(experiment, near, once=True)
    assert trainer.step == trainer.model.taken == 30
    assert not saved(near)[-1].is_resumable
    shutil.rmtree(near)
    assert last_step_of(experiment, near) == saved_steps(far)[-1] == 30


def test_a_late_scorer_counts_its_window_in_epochs_too(tmp_path):
    rule = mp.EarlyStop(window_epochs=4)
    experiment = mp.Experiment(
        Plateau(count=20), epochs=12, save=mp.Every(epochs=2), early_stop=rule
    )
    train(experiment, tmp_path)
    score(experiment, tmp_path)
    assert (saved_steps(tmp_path)[-1], set_aside(tmp_path)) == (30, [40, 50, 60])


def test_a_trials_result_is_its_best_up_to_the_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(mp.RunnerManager, "start", start_here)
    assert (
        tune(tmp_path, 1, "--search", "task.lr=log:1e-4:1e-2", experiment=f"{__name__}:plateau")
        == 0
    )
    (trial,) = trials_of(tmp_path)
    assert (trial.state, trial.step, trial.value) == ("complete", 10, pytest.approx(1 / 3))


def test_a_scorer_with_an_outdated_rule_sets_nothing_aside(tmp_path):
    train(replace(plateau, early_stop=mp.EarlyStop(window=99)), tmp_path)
    score(plateau, tmp_path)
    assert (saved_steps(tmp_path), set_aside(tmp_path)) == ([40, 60], [])
