"""Saves that would never come, or that a resume would pass over, and metrics that never will."""

import pytest
import torch

import milepost as mp
from tests.checkpoint.disks import quick
from tests.checkpoint.support import number_in, numbered, save_steps, steps_in
from tests.ranks import run_ranks


def count_by_512(directory, stop, keep):
    state = numbered(0)
    with mp.Checkpointer(quick(directory), every=mp.Every(steps=10_000), keep=keep) as saver:
        for step in range(saver.resume(state) + 512, stop, 512):
            saver.maybe_save(step, state)
    return steps_in(directory)


def test_a_step_that_skips_a_multiple_is_saved_once_it_has_passed_it_also_after_a_resume(tmp_path):
    assert count_by_512(tmp_path, 25_000, mp.Keep()) == [10_240, 20_480, 24_576]
    assert count_by_512(tmp_path, 41_000, mp.Keep()) == [20_480, 24_576, 30_208, 40_448, 40_960]


def test_a_step_that_is_counted_in_place_in_a_tensor_passes_its_multiples_too(tmp_path):
    step = torch.tensor(0)
    with mp.Checkpointer(tmp_path, every=mp.Every(steps=2000)) as saver:
        for _ in range(9):
            step += 512
            saver.maybe_save(step, numbered(0))
    assert steps_in(tmp_path) == [2048, 4096, 4608]


def test_milestones_are_kept_where_steps_skip_their_multiples(tmp_path):
    keep = mp.Keep(last=1, every_steps=30_000)
    assert count_by_512(tmp_path, 45_000, keep) == [30_208, 44_544]
    assert count_by_512(tmp_path, 85_000, keep) == [30_208, 60_416, 84_992]


def test_a_passed_multiple_stays_due_until_it_is_saved(tmp_path):
    with mp.Checkpointer(tmp_path, every=mp.Every(steps=10)) as saver:
        assert [saver.is_due(step) for step in (7, 14, 14, 15)] == [False, True, True, True]
        saver.save(15, numbered(15))
        assert [saver.is_due(step) for step in (15, 19, 20)] == [False, False, True]


@pytest.mark.parametrize("resumes", [False, True], ids=["no resume", "its step is ignored"])
@pytest.mark.parametrize("step", [50, 100])
def test_a_second_run_in_a_directory_is_refused_at_its_first_save(tmp_path, resumes, step):
    save_steps(tmp_path, [100, 200])
    with mp.Checkpointer(tmp_path) as saver:
        if resumes:
            saver.resume(numbered(0))
        with pytest.raises(mp.UsageError, match="already holds the later step 200"):
            saver.save(step, numbered(1))
    assert list(map(number_in, mp.checkpoints(tmp_path))) == [100, 200]


def test_a_step_that_starts_again_in_each_epoch_is_refused(tmp_path):
    with pytest.raises(mp.UsageError, match="already holds the later step 2"):
        save_steps(tmp_path, [1, 2, 1])


def test_earlier_steps_can_be_saved_after_going_back_or_where_order_is_waived(tmp_path):
    save_steps(tmp_path, [1, 5, 9])
    with mp.Checkpointer(tmp_path) as saver:
        saver.resume(numbered(0), step=5)
        saver.retire([saver.save(7, numbered(7)).result()])
        saver.save(6, numbered(6))
    save_steps(tmp_path, [3], in_order=False)
    assert steps_in(tmp_path) == [1, 3, 5, 6]


def save_an_earlier_step(directory):
    with mp.Checkpointer(directory) as saver, pytest.raises(mp.UsageError) as refusal:
        saver.save(1, numbered(1))
    return str(refusal.value)


def test_every_rank_hears_the_refusal(tmp_path):
    save_steps(tmp_path, [9])
    assert all("later step 9" in text for text in run_ranks(2, save_an_earlier_step, tmp_path))


@pytest.mark.parametrize(
    ("metric", "given", "last_saved"),
    [("val_loss", "val/loss", 2), ("val/acc", "val/loss", 9), ("accuracy", "loss", 9)],
)
def test_a_metric_that_the_loop_never_gives_is_refused(tmp_path, metric, given, last_saved):
    keep = mp.Keep(last=1, best=1, metric=metric)
    with (
        pytest.raises(mp.UsageError, match=f"ranks by {metric}, but step 1 has only {given}"),
        mp.Checkpointer(quick(tmp_path), keep=keep) as saver,
    ):
        for step in range(1, 10):
            saver.save(step, numbered(step), {given: step})
    assert steps_in(tmp_path) == list(range(1, last_saved + 1))


@pytest.mark.parametrize("metric", ["eval/accuracy", "evl/loss"])
def test_a_metric_that_a_scorer_does_not_give_is_refused_after_its_first_score(tmp_path, metric):
    keep = mp.Keep(last=1, best=1, metric=metric, unscored=0)
    with (
        pytest.raises(mp.UsageError, match="has only eval/loss"),
        mp.Checkpointer(tmp_path, keep=keep, background=False) as saver,
    ):
        saver.save(1, numbered(1)).result().record("eval", {"loss": 1})
        saver.save(2, numbered(2))
    assert steps_in(tmp_path) == [1, 2]


def test_a_scorer_that_comes_after_the_training_is_told_of_the_wrong_metric(tmp_path):
    save_steps(tmp_path, [1, 2, 3], keep=mp.Keep(last=1, best=1, metric="eval/los"))
    with pytest.raises(mp.UsageError, match=r"Did you mean eval/loss\?"):
        for checkpoint in mp.watch(tmp_path, "eval"):
            checkpoint.record("eval", {"loss": 1})
    assert steps_in(tmp_path) == [1, 2, 3]


def test_scores_recorded_under_another_name_than_the_followers_cost_no_checkpoint(tmp_path):
    save_steps(tmp_path, [1, 2, 3], keep=mp.Keep(last=1, best=1, metric="eval/loss"))
    for checkpoint in mp.watch(tmp_path, "eval"):
        checkpoint.record("validation", {"loss": 1})
    assert steps_in(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("early", ["reconstruction_loss", "train_reconstruction_loss"])
def test_a_later_metric_is_not_taken_for_a_misspelling_of_its_training_twin(tmp_path, early):
    keep = mp.Keep(last=1, best=1, metric="val_reconstruction_loss")
    with mp.Checkpointer(tmp_path, keep=keep) as saver:
        for step in (1, 2, 3):
            saver.save(step, numbered(step), {early: 1} | ({keep.metric: 1} if step == 3 else {}))
    assert steps_in(tmp_path) == [1, 2, 3]


def test_a_metric_may_come_with_later_saves_only_or_be_added_at_a_restart(tmp_path):
    with mp.Checkpointer(tmp_path, keep=mp.Keep(best=1, metric="loss/val")) as saver:
        for step in (1, 2, 3):
            metrics = {"loss/train": 1} | ({"loss/val": 1} if step == 3 else {})
            saver.save(step, numbered(step), metrics).result().record("eval", {"loss": 1})
    save_steps(tmp_path, [4, 5], keep=mp.Keep(best=1, metric="eval/bleu"))
    assert steps_in(tmp_path) == [1, 2, 3, 4, 5]
