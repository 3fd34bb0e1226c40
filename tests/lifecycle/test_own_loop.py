"""What the life cycle must allow for in a loop that the user has written."""

import json
import multiprocessing
import signal
import time

import pytest
import torch
import torch.distributed as dist

import milepost as mp
from milepost.run.directory import RunDirectory
from milepost.run.metrics_log import read_metrics
from milepost.run.training_log import TrainingLog
from milepost.storage import locate
from tests.checkpoint.support import numbered, steps_in
from tests.lifecycle.ways import OwnLoop, in_a_child
from tests.ranks import run_ranks
from tests.support import saved_steps
from tests.tasks import regress
from tests.waiting import PATIENCE

RARELY = mp.Every(steps=100)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def rows_in(folder):
    rows = read_metrics(locate(folder))
    return [(row["step"], *sorted(row.keys() - {"step", "stage", "time"})) for row in rows]


def test_every_checkpointer_of_a_loop_saves_before_a_signal_raises(tmp_path):
    with (
        pytest.raises(mp.Interrupted),
        mp.Checkpointer(tmp_path / "a", every=RARELY) as first,
        mp.Checkpointer(tmp_path / "b", every=RARELY) as second,
    ):
        for step in range(1, 9):
            if step == 3:
                terminate()
            first.maybe_save(step, numbered(step))
            second.maybe_save(step, numbered(step))
    assert steps_in(tmp_path / "a") == steps_in(tmp_path / "b") == [3]


def test_a_checkpointer_that_is_no_longer_asked_delays_a_signal_by_one_step(tmp_path):
    with (
        pytest.raises(mp.Interrupted),
        mp.Checkpointer(tmp_path / "idle", every=RARELY) as idle,
        mp.Checkpointer(tmp_path / "busy", every=RARELY) as busy,
    ):
        idle.maybe_save(1, numbered(1))
        terminate()
        for step in range(1, 9):
            busy.maybe_save(step, numbered(step))
    assert steps_in(tmp_path / "busy") == [1, 2]


def test_a_checkpointer_in_a_trainers_hook_leaves_the_raising_to_the_trainer(tmp_path):
    def hook(result):
        if result.step == 3:
            terminate()
        saver.maybe_save(result.step, numbered(result.step))

    with (
        pytest.raises(mp.Interrupted),
        mp.Checkpointer(tmp_path / "own", every=RARELY) as saver,
        mp.Trainer(regress, tmp_path / "run", hooks=[hook]) as trainer,
    ):
        trainer.train()
    assert (steps_in(tmp_path / "own"), saved_steps(tmp_path / "run")) == ([3], [0, 3])


def test_a_signal_waits_for_the_step_to_advance_where_gradients_accumulate(tmp_path):
    with pytest.raises(mp.Interrupted), mp.Checkpointer(tmp_path, every=RARELY) as saver:
        for batch in range(1, 20):
            if batch == 5:
                terminate()
            if saver.is_due(batch // 4):
                saver.save(batch // 4, numbered(batch))
    assert (steps_in(tmp_path), batch) == ([0, 2], 8)


def test_a_signal_after_the_last_step_is_raised_once_the_directory_is_closed(tmp_path):
    with pytest.raises(mp.Interrupted), mp.Checkpointer(tmp_path, every=mp.Every(1)) as saver:
        saver.maybe_save(1, numbered(1))
        terminate()
    assert (steps_in(tmp_path), OwnLoop(tmp_path).facts()["state"]) == ([1], "finished")


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_loop_that_catches_the_signal_still_counts_as_stopped(tmp_path, is_closed):
    before, saver = signal.getsignal(signal.SIGINT), mp.Checkpointer(tmp_path, every=RARELY)
    saver.maybe_save(1, numbered(1))
    signal.raise_signal(signal.SIGINT)
    try:
        saver.maybe_save(2, numbered(2))
    except KeyboardInterrupt:
        if is_closed:
            saver.close()
    del saver
    assert (steps_in(tmp_path), OwnLoop(tmp_path).facts()["state"]) == ([2], "stopped")
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.parametrize("every", [None, RARELY])
def test_no_signal_is_held_before_a_step_has_ended(tmp_path, every):
    def start():
        with mp.Checkpointer(tmp_path, every=every) as saver:
            saver.resume(numbered(0))
            terminate()

    assert in_a_child(start) == -signal.SIGTERM


def test_a_process_that_the_loop_forks_can_be_terminated(tmp_path):
    context = multiprocessing.get_context("fork")

    def sleep(started):
        started.set()
        time.sleep(PATIENCE)

    with mp.Checkpointer(tmp_path, every=RARELY) as saver:
        saver.maybe_save(1, numbered(1))
        child = context.Process(target=sleep, args=[started := context.Event()])
        child.start()
        started.wait()
        child.terminate()
        child.join()
        assert (child.exitcode, saver.is_due(2)) == (-signal.SIGTERM, False)


def signal_one_rank(folder):
    def act():
        if dist.get_rank():
            terminate()

    with pytest.raises(mp.Interrupted) as stop:
        OwnLoop(folder).train({6: act})
    return stop.value.code


def test_one_ranks_signal_stops_all_at_the_same_step(tmp_path):
    assert run_ranks(2, signal_one_rank, tmp_path) == [143, 143]
    assert (steps_in(tmp_path), OwnLoop(tmp_path).logged_steps()) == ([4, 6], [2, 4, 6])


def test_metrics_are_logged_at_the_interval_at_a_save_and_when_they_are_new(tmp_path):
    with mp.Checkpointer(tmp_path, every=mp.Every(steps=30)) as saver:
        for step in range(1, 45):
            scores = {"accuracy": 0.5} if step == 7 else {}
            saver.maybe_save(step, numbered(step), {"loss": torch.tensor(0.1), **scores})
        saver.save(44, numbered(44), {"test": 1})
    expected = [(1, "loss"), (7, "accuracy", "loss"), (20, "loss"), (30, "loss"), (40, "loss")]
    assert rows_in(tmp_path) == [*expected, (44, "test")]


def test_a_loop_that_forgets_to_resume_is_refused_with_its_log_whole(tmp_path):
    OwnLoop(tmp_path).train()
    before = (tmp_path / "metrics.jsonl").read_bytes()
    with (
        pytest.raises(mp.UsageError, match="already holds the later step"),
        mp.Checkpointer(tmp_path, every=mp.Every(steps=4)) as saver,
    ):
        for step in range(1, 5):
            saver.maybe_save(step, numbered(step), {"loss": 1})
    assert (tmp_path / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize("opens_early", [True, False])
@pytest.mark.parametrize("line", ['{"step": 3, "time": 1.0, "steps": 12}', "step 3"])
def test_the_programs_own_log_loses_nothing(tmp_path, opens_early, line):
    way, file = OwnLoop(tmp_path), tmp_path / "metrics.jsonl"

    def append():
        with file.open("a") as log:
            print(line, file=log)

    if opens_early:
        file.touch()
    for _ in range(2):
        way.train({7: append, 11: append}, back_to=4 if way.saved_steps() else None)
    assert file.read_text().splitlines().count(line) == 4
    assert (file.read_text() == f"{line}\n" * 4) == opens_early
    assert [row for row in rows_in(tmp_path / ".milepost") if row[0] > 8] == [
        (10, "loss"),
        (12, "loss"),
    ]


def test_the_rows_that_a_released_plug_in_logged_twice_are_kept_once(tmp_path):
    logged = [(2, "loss", 9), (4, "loss", 9), (4, "eval", 9), (6, "loss", 9), (8, "loss", 9)]
    logged += [(4, "loss", 1), (6, "loss", 1)]
    rows = [{name: value, "step": step, "time": 1.5, "steps": None} for step, name, value in logged]
    (tmp_path / "metrics.jsonl").write_text('\n{"loss": 0.\n' + "\n".join(map(json.dumps, rows)))
    log = TrainingLog(RunDirectory(tmp_path, is_plain=True), is_hosted=True)
    assert log.open(6) == {"loss": 1}
    log.write(6, 0, {"loss": 1})
    log.write(8, 0, {"loss": 1})
    log.end(8)
    found = [(row["step"], row.get("loss")) for row in read_metrics(locate(tmp_path))]
    assert found == [(2, 9), (4, 1), (4, None), (6, 1), (8, 1)]


def test_a_model_that_is_cast_after_the_resume_is_not_refused(tmp_path):
    model = torch.nn.Linear(2, 2)
    with mp.Checkpointer(tmp_path, every=mp.Every(steps=1)) as saver:
        saver.resume({"model": model})
        saver.maybe_save(1, {"model": model.double()})
    assert steps_in(tmp_path) == [1]


@pytest.mark.parametrize("every", [mp.Every(steps=2), mp.Every(seconds=1e-9)], ids=str)
def test_a_loop_that_asks_after_each_micro_batch_is_saved_only_where_a_step_ends(tmp_path, every):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state, saved_after = {"model": model, "optimizer": optimizer}, []
    with mp.Checkpointer(tmp_path, every=every) as saver:
        saver.resume(state)
        for batch in range(1, 13):
            model(torch.ones(2)).sum().backward()
            if batch % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if saver.maybe_save(batch // 3, state):
                saved_after.append(batch)
    assert saved_after == ([6, 12] if every.steps else [3, 6, 9, 12])


def test_a_step_that_counts_tokens_is_logged_as_it_passes_each_multiple(tmp_path):
    with mp.Checkpointer(tmp_path, every=mp.Every(steps=999), log=mp.Logging(100)) as saver:
        for tokens in range(33, 340, 33):
            saver.maybe_save(tokens, {"weight": torch.zeros(1)}, {"loss": 1.0})
        saver.save(330, {"weight": torch.zeros(1)}, {"loss": 0.5})
    rows = [(row["step"], row["loss"]) for row in read_metrics(locate(tmp_path))]
    assert rows == [(33, 1.0), (132, 1.0), (231, 1.0), (330, 1.0), (330, 0.5)]
