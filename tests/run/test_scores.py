"""A job's journal is the truth about its scores, and its other files follow from that."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from milepost.run import scores
from milepost.run.directory import RunDirectory
from milepost.run.score_journal import PROCESSED, Journal, Withdrawals, score_file
from milepost.run.score_writer import ScoreWriter, withdraw_scores
from milepost.storage import locate
from tests.faults.harness import DAMAGES
from tests.support import ROOT, scalars, score_in


def test_a_damaged_byte_costs_a_score_file_one_line(tmp_path):
    folder = locate(tmp_path)
    score_file(folder, 4).write(b"accuracy: 0.5\nlo\xffss: 2.0\n")
    assert scores.latest_scores(folder) == (4, {"accuracy": 0.5})


def test_a_damaged_byte_costs_the_list_of_processed_checkpoints_one_line(tmp_path):
    results, checkpoint = ScoreWriter(locate(tmp_path)), SimpleNamespace(step=4, save_id="abc")
    (tmp_path / PROCESSED).write_bytes(b"ckpt-00000001 def\nckpt-00000002 \xff\n")
    assert not results.has_processed(checkpoint)
    results.publish(4, {"loss": 1}, save_id="abc")
    assert (tmp_path / PROCESSED).read_text() == "ckpt-00000001 def\nckpt-00000004 abc\n"


def score(results, steps):
    for step in steps:
        results.catch_up()
        results.publish(step, {"loss": step}, save_id="abc")


def assert_each_once(folder, steps):
    journal = Journal(locate(folder))
    journal.read()
    assert sorted(journal.entries) == list(steps)
    assert scalars(folder)["loss"] == [(step, step) for step in steps]
    listed = (folder / PROCESSED).read_text().splitlines()
    assert sorted(listed) == [f"ckpt-{step:08} abc" for step in steps]


def test_a_job_that_starts_while_its_scores_are_being_fetched_sees_them_all(tmp_path):
    folder = locate(tmp_path / "eval_dev")
    with closing(ScoreWriter(folder)) as mirror, closing(ScoreWriter(folder)) as job:
        score(mirror, [1])
        job.catch_up()
        score(mirror, [2, 3])
        score(job, [4])
    assert_each_once(folder.path, range(1, 5))


def test_two_writers_at_once_leave_each_score_once(tmp_path):
    def write(steps):
        with closing(ScoreWriter(locate(tmp_path / "eval_dev"))) as results:
            score(results, steps)
            results.complete_events()

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, [range(1, 30), range(30, 60)]))
    assert_each_once(tmp_path / "eval_dev", range(1, 60))


@pytest.fixture
def folder(tmp_path):
    with closing(ScoreWriter(locate(tmp_path / "eval_dev"))) as writer:
        score(writer, range(1, 7))
    return tmp_path / "eval_dev"


def losses(folder):
    return scores.ScoreHistory(locate(folder)).of("loss")


def start_job(folder):
    with closing(ScoreWriter(locate(folder))) as writer:
        writer.catch_up()


def text_files(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.e]*")}


def test_no_score_is_taken_from_the_files_that_people_read(folder):
    before = text_files(folder)
    (folder / "score-00000002.txt").write_text("loss: -5\n")
    (folder / "score-00000009.txt").write_text("loss: -9\n")
    (folder / PROCESSED).write_text("ckpt-00000008 abc failed: forged\n")
    history = scores.ScoreHistory(locate(folder))
    assert history.of("loss") == {step: step for step in range(1, 7)}
    assert history.failed_steps() == set()
    start_job(folder)
    assert before.items() <= text_files(folder).items()
    assert_each_once(folder, range(1, 7))


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kept", [".scores.log", ".scores.copy.log"])
def test_either_copy_of_the_journal_gives_back_all_the_rest(folder, kept, damage):
    before = text_files(folder)
    for file in folder.iterdir():
        if file.name != kept:
            DAMAGES[damage](file)
    assert losses(folder) == {step: step for step in range(1, 7)}
    assert scores.problems_in(locate(folder))
    start_job(folder)
    assert text_files(folder) == before and scores.problems_in(locate(folder)) == []
    assert_each_once(folder, range(1, 7))
    assert (folder / ".scores.log").read_bytes() == (folder / ".scores.copy.log").read_bytes()


def test_a_score_that_an_overlapping_writer_has_overwritten_is_entered_again(folder):
    stale = {file: file.read_bytes() for file in folder.glob(".[sw]*")}
    with closing(ScoreWriter(locate(folder))) as writer:
        score(writer, [7])
        for file, data in stale.items():
            file.write_bytes(data)
        writer.catch_up()
    assert_each_once(folder, range(1, 8))


def test_a_withdrawal_that_a_kill_has_cut_short_counts_at_once_and_is_seen_to_be_unfinished(folder):
    Withdrawals.add(locate(folder.parent), 4)
    assert list(losses(folder)) == [1, 2, 3, 4] and scores.has_scores_after(locate(folder), 4)
    start_job(folder)
    assert not scores.has_scores_after(locate(folder), 4)
    assert_each_once(folder, range(1, 5))


def test_a_released_journal_keeps_its_failure_and_its_withdrawal_and_gains_a_copy(tmp_path):
    """Step 1 was damaged, and step 4 was scored and withdrawn."""
    run = shutil.copytree(ROOT / "tests/fixtures/scores_1", tmp_path / "run")
    for job in (run / "eval_dev", run / "decoder_dev"):
        before, history = text_files(job), scores.ScoreHistory(locate(job))
        assert history.read() == {at: score_in(job / f"score-{at:08d}.txt") for at in (0, 2, 3)}
        assert history.failed_steps() == {1} and scores.problems_in(locate(job)) == []
        start_job(job)
        assert text_files(job) == before
    with closing(ScoreWriter(locate(run / "eval_dev"))) as writer:
        score(writer, [5])
    (run / "eval_dev/.scores.log").unlink()
    assert losses(run / "eval_dev") == {0: 180, 2: 161.49048, 3: 149.51869, 5: 5}


def test_the_first_releases_score_files_enter_the_journal_and_can_be_withdrawn(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run_1", tmp_path / "run")
    folder = run / "eval_dev"
    before, expected = text_files(folder), losses(folder)
    assert expected == {at: score_in(folder / f"score-{at:08d}.txt")["loss"] for at in (0, 2, 4)}
    start_job(folder)
    assert text_files(folder) == before
    withdraw_scores(RunDirectory(run), 2)
    assert not (folder / "score-00000004.txt").exists()
    for file in folder.glob("score-*"):
        file.unlink()
    assert losses(folder) == {0: expected[0], 2: expected[2]}
