"""What a TensorBoard shows that has been running all along, and what a new one does."""

from contextlib import closing

import pytest

from milepost.run.directory import RunDirectory
from milepost.run.events import EventLog, write_events
from milepost.run.score_writer import ScoreWriter, withdraw_scores
from milepost.storage import locate
from tests.boards import live_board
from tests.support import scalars


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def shown(board, run):
    with live_board(run) as fresh:
        curves = board.curves()
        assert fresh.curves() == curves
    return curves


def test_withdrawn_replaced_and_late_scores_show_as_the_run_has_them(run):
    with live_board(run) as board, closing(ScoreWriter(locate(run / "eval_dev"))) as results:
        for step in (2, 4, 6):
            results.publish(step, {"loss": step} | ({"new\nname": 1} if step > 2 else {}))
        assert board.curves()["eval_dev", "new\nname"] == [(4, 1), (6, 1)]
        withdraw_scores(RunDirectory(run), 2)
        assert shown(board, run) == {("eval_dev", "loss"): [(2, 2)]}
        for step, loss in (8, 80), (1, 10), (2, 20):
            results.catch_up()
            results.publish(step, {"loss": loss})
        assert shown(board, run) == {("eval_dev", "loss"): [(1, 10), (2, 20), (8, 80)]}
        withdraw_scores(RunDirectory(run), -1)
        assert shown(board, run) == {}


def test_the_trainers_undone_steps_go_at_once_and_its_files_stay_few(run):
    expected = []
    with live_board(run) as board:
        for start in range(0, 120, 10):
            with closing(EventLog(locate(run / "train"), start)) as log:
                assert board.curves() == ({("train", "loss"): expected} if expected else {})
                log.write(start + 10, {"loss": start})
                log.write(start + 11, {"loss": -1, "undone": -1})
            expected.append((start + 10, start))
        EventLog(locate(run / "train"), 120).close()
        assert shown(board, run) == {("train", "loss"): expected}
    assert len(list((run / "train").iterdir())) <= 6


def test_the_first_releases_file_for_each_score_becomes_a_few_under_a_running_board(run):
    (folder := run / "eval_dev").mkdir(parents=True)
    for step in range(40):
        write_events(locate(folder), step, "eval_dev", {"loss": step})
        (folder / f"score-{step:08d}.txt").write_text(f"loss: {step}\n")
    with live_board(run) as board:
        board.curves()
        for step in range(40, 50):
            with closing(ScoreWriter(locate(folder))) as results:
                results.publish(step, {"loss": step})
            assert board.curves() == {("eval_dev", "loss"): [(at, at) for at in range(step + 1)]}
        assert shown(board, run)["eval_dev", "loss"] == scalars(folder)["loss"]
    assert len(list(folder.glob("events.*"))) <= 6
