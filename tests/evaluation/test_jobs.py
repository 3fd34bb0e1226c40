import errno
import json
import shutil
import signal
from dataclasses import dataclass, replace

import pytest
import torch

import milepost as mp
from milepost.checkpoint import Watcher
from milepost.run.events import Curves
from milepost.storage import retry
from milepost.storage.disk import Disk
from tests.checkpoint.disks import CountingDisk
from tests.support import command, exit_code, fork, saved, saved_steps, scalars, score_in, train
from tests.tasks import LeNet, Regress, lenet, meet_fate


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    assert command("train", "tests.tasks:lenet", run) == 0
    return run


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def scored(folder):
    return [int(file.stem.removeprefix("score-")) for file in sorted(folder.glob("score-*.txt"))]


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if file.is_file()}


def lenet_loss(checkpoint, part):
    model, dataset = LeNet().build_model(), LeNet().build_data("dev").dataset
    checkpoint.restore({part: model})
    return LeNet().loss(model, torch.utils.data.default_collate(dataset)).loss.item()


def test_the_evaluator_writes_sorted_scores_of_the_averaged_weights(run):
    assert command("eval", run) == 0
    checkpoint = saved(run)[-1]
    loss = checkpoint.scores["eval_dev/log_pplx"]
    text = (run / "eval_dev/score-00000002.txt").read_text()
    assert text == f"log_pplx: {loss:.8g}\nloss: {loss:.8g}\ntotal_samples: 7\n"
    assert loss == pytest.approx(lenet_loss(checkpoint, "averaged"))
    assert loss != pytest.approx(lenet_loss(checkpoint, "model"))
    assert scalars(run / "eval_dev")["log_pplx"] == [(2, pytest.approx(loss))]
    assert "conv2d" in (run / "eval_dev/eval_dev.graph.txt").read_text()
    assert "ema_decay : 0.9\n" in (run / "eval_dev/params.txt").read_text()


def test_the_decoder_takes_the_newest_and_writes_a_line_for_each_example(run):
    assert command("decode", run) == 0
    folder = run / "decoder_dev"
    rows = [
        json.loads(line)
        for line in (folder / "decoder_out_00000002.jsonl").read_text().splitlines()
    ]
    score = score_in(folder / "score-00000002.txt")
    assert scored(folder) == [2]
    assert [row["label"] for row in rows] == [int(y) for _, y in LeNet().build_data("dev").dataset]
    assert score["accuracy"] == pytest.approx(sum(row["guess"] == row["label"] for row in rows) / 7)
    assert score["examples/sec"] > 0


@pytest.mark.parametrize(("flags", "steps"), [([], [2]), (["--all"], [0, 2])])
def test_running_again_does_nothing_unless_strict_calls_that_an_error(run, flags, steps):
    assert command("eval", run, *flags) == 0
    before = stamps(run / "eval_dev")
    assert command("eval", run, *flags) == 0
    assert command("eval", run, *flags, "--strict") == 1
    assert stamps(run / "eval_dev") == before
    lines = (run / "eval_dev/processed_ckpts.txt").read_text().splitlines()
    assert [line.split()[0] for line in lines] == [f"ckpt-{step:08d}" for step in steps]
    times = [before[run / f"eval_dev/score-{step:08d}.txt"] for step in steps]
    assert times == sorted(times)


def test_a_named_checkpoint_is_scored_alone(run):
    command("eval", run)
    before = (run / "eval_dev/score-00000002.txt").stat().st_mtime_ns
    assert command("eval", run, "--checkpoint", run / "train/ckpt-00000000") == 0
    assert scored(run / "eval_dev") == [0, 2]
    assert (run / "eval_dev/score-00000002.txt").stat().st_mtime_ns == before


def test_another_runs_checkpoint_is_only_read(run, tmp_path):
    before = stamps(run)
    flags = ["--experiment", "tests.tasks:lenet", "--checkpoint", run / "train/ckpt-00000002"]
    assert command("decode", tmp_path / "fresh", *flags) == 0
    assert scored(tmp_path / "fresh/decoder_dev") == [2]
    assert stamps(run) == before


def test_a_split_a_first_step_and_a_number_of_samples_can_be_set(run):
    assert (
        command(
            "eval", run, "--all", "--split", "test", "--eval.first_step", 1, "--eval.samples", 3
        )
        == 0
    )
    assert scored(run / "eval_test") == [2]
    assert score_in(run / "eval_test/score-00000002.txt")["total_samples"] == 3


def test_once_takes_what_is_there_while_the_trainer_runs(tmp_path):
    with mp.Trainer(lenet, tmp_path) as trainer:
        trainer.save()
        assert command("eval", tmp_path, "--once") == 0
    assert scored(tmp_path / "eval_dev") == [0]


@dataclass(frozen=True)
class Mortal(Regress):
    def evaluate(self, model, batch):
        meet_fate(f"call{len(CALLS)}")
        CALLS.append(None)
        return self.loss(model, batch)


CALLS = []
SIX = mp.Experiment(Mortal(), 5, save=mp.Every(steps=1), keep=mp.Keep(last=None))


def die_after_publishing(run):
    record = Watcher.write_scores

    def record_or_die(watcher, checkpoint, scores):
        meet_fate(f"record{checkpoint.step}")
        record(watcher, checkpoint, scores)

    Watcher.write_scores = record_or_die
    return command("eval", run, "--all")


@pytest.mark.parametrize("moment", ["call7", "record2"])
def test_an_evaluator_killed_in_the_third_of_six_leaves_one_score_and_event_each(tmp_path, moment):
    run = tmp_path / "run"
    train(SIX, run)
    (tmp_path / f"{moment}.SIGKILL").touch()
    assert exit_code(fork(die_after_publishing, run, FATE=tmp_path)) == -signal.SIGKILL
    assert ["eval_dev/loss" in c.scores for c in saved(run)] == [True] * 2 + [False] * 4
    assert command("eval", run, "--all") == 0
    assert scored(run / "eval_dev") == list(range(6))
    assert [step for step, _ in scalars(run / "eval_dev")["loss"]] == list(range(6))
    assert len((run / "eval_dev/processed_ckpts.txt").read_text().splitlines()) == 6


@pytest.mark.parametrize("file", ["model.*", "manifest.json"])
def test_a_truncated_checkpoint_is_recorded_as_failed_and_the_rest_are_scored(tmp_path, file):
    train(replace(SIX, steps=3), tmp_path)
    damaged = next(saved(tmp_path)[1].path.glob(file))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert command("eval", tmp_path, "--all") == 0
    assert scored(tmp_path / "eval_dev") == [0, 2, 3]
    lines = (tmp_path / "eval_dev/processed_ckpts.txt").read_text().splitlines()
    assert ["failed" in line for line in lines] == [False, True, False, False]
    assert damaged.name in lines[1]


def test_a_step_that_is_saved_again_is_scored_again_and_shows_once(tmp_path):
    with mp.Trainer(SIX, tmp_path) as trainer:
        for _ in range(2):
            trainer.model[4].bias.data += 10
            trainer.save()
            mp.RunnerManager(SIX, tmp_path).run("eval_dev", once=True)
        expected = trainer.evaluate()["validation_loss"]
    assert scalars(tmp_path / "eval_dev")["loss"] == [(0, pytest.approx(expected))]


def test_training_never_waits_for_scores_and_logs_what_it_passes_over(tmp_path, caplog):
    keep = mp.Keep(last=1, best=1, metric="eval_dev/loss", unscored=2)
    train(replace(SIX, keep=keep), tmp_path)
    assert saved_steps(tmp_path) == [3, 4, 5]
    assert caplog.text.count("is passed over") == 3
    assert command("eval", tmp_path) == 0
    assert scored(tmp_path / "eval_dev") == [3, 4, 5]


def test_transient_storage_errors_are_retried(run, monkeypatch):
    failures, rename = [OSError(errno.ESTALE, "Stale file handle")] * 2, Disk.rename

    def flaky(disk, source, target):
        if target.endswith("score-00000002.txt") and failures:
            raise failures.pop()
        rename(disk, source, target)

    monkeypatch.setattr(Disk, "rename", flaky)
    monkeypatch.setattr(retry, "FIRST_DELAY_SECONDS", 0.001)
    assert command("eval", run) == 0
    assert (failures, scored(run / "eval_dev")) == ([], [2])


def test_another_runs_score_never_passes_for_this_ones(run, trained):
    assert command("eval", run, "--checkpoint", trained / "train/ckpt-00000002") == 2
    assert not (run / "eval_dev").exists()


@pytest.mark.parametrize("ema_decay", [None, 0.9])
def test_a_job_reads_frozen_weights_once_and_scores_as_if_it_had_not(tmp_path, ema_decay):
    task = Regress(width=8192, frozen=True)
    experiment, disk = replace(SIX, task=task, steps=4, ema_decay=ema_decay), CountingDisk()
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train()
        expected = trainer.evaluate()["validation_loss"]
    mp.RunnerManager(experiment, disk.at(tmp_path)).run("eval_dev", all_checkpoints=True)
    frozen, trained = 5 * 8192 * 4, 8193 * 4
    read = disk.bytes_read["model"] + disk.bytes_read["averaged"]
    assert frozen < read - 5 * trained < 1.5 * frozen
    assert saved(tmp_path)[-1].scores["eval_dev/loss"] == pytest.approx(expected)


def test_a_sidecar_whose_events_cannot_be_written_says_so_at_its_end(run, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    with monkeypatch.context() as patch:
        patch.setattr(Curves, "update", refuse)
        assert command("eval", run, "--all") == 1
    assert "The same command adds them" in capsys.readouterr().err
    assert command("eval", run, "--all") == 0
    assert [step for step, _ in scalars(run / "eval_dev")["log_pplx"]] == scored(run / "eval_dev")


def test_a_checkpoint_whose_notes_are_lost_is_kept_and_gets_its_exact_score_back(tmp_path):
    experiment = replace(SIX, steps=3, keep=mp.Keep(last=1, best=1, metric="eval_dev/loss"))
    train(experiment, tmp_path)
    mp.RunnerManager(experiment, tmp_path).run("eval_dev")
    best = min(saved(tmp_path), key=lambda checkpoint: checkpoint.scores["eval_dev/loss"])
    scores = best.scores
    for note in best.path.glob("*.eval_dev.json"):
        note.write_text("{")
    train(experiment := replace(experiment, steps=4), tmp_path)
    assert best.step in saved_steps(tmp_path) and best.scores == {}
    CALLS.clear()
    mp.RunnerManager(experiment, tmp_path).run("eval_dev", checkpoint=best.step)
    assert (best.scores, CALLS) == (scores, [])
