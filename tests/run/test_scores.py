from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

from milepost.run import scores
from milepost.run.results import Results
from milepost.run.score_journal import Journal
from milepost.storage import locate
from tests.support import scalars


def test_a_damaged_byte_costs_a_score_file_one_line(tmp_path):
    folder = locate(tmp_path)
    scores.score_file(folder, 4).write(b"accuracy: 0.5\nlo\xffss: 2.0\n")
    assert scores.latest_scores(folder) == (4, {"accuracy": 0.5})


def test_a_damaged_byte_costs_the_list_of_processed_checkpoints_one_line(tmp_path):
    results, checkpoint = Results(locate(tmp_path)), SimpleNamespace(step=4, save_id="abc")
    (tmp_path / scores.PROCESSED).write_bytes(b"ckpt-00000001 def\nckpt-00000002 \xff\n")
    assert not results.is_processed(checkpoint)
    results.mark_processed(checkpoint)
    assert (tmp_path / scores.PROCESSED).read_text() == "ckpt-00000001 def\nckpt-00000004 abc\n"


def score(results, steps):
    for step in steps:
        results.catch_up()
        results.publish(step, {"loss": step}, save_id="abc")
        results.mark_processed(SimpleNamespace(step=step, save_id="abc"))


def assert_each_once(folder, steps):
    journal = Journal(locate(folder))
    journal.read()
    assert sorted(journal.entries) == list(steps)
    assert scalars(folder)["loss"] == [(step, step) for step in steps]
    listed = (folder / scores.PROCESSED).read_text().splitlines()
    assert sorted(listed) == [f"ckpt-{step:08} abc" for step in steps]


def test_a_job_that_starts_while_its_scores_are_being_fetched_sees_them_all(tmp_path):
    folder = locate(tmp_path / "eval_dev")
    with closing(Results(folder)) as mirror, closing(Results(folder)) as job:
        score(mirror, [1])
        job.catch_up()
        score(mirror, [2, 3])
        score(job, [4])
    assert_each_once(folder.path, range(1, 5))


def test_two_writers_at_once_leave_each_score_once(tmp_path):
    def write(steps):
        with closing(Results(locate(tmp_path / "eval_dev"))) as results:
            score(results, steps)
            results.complete_events()

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, [range(1, 30), range(30, 60)]))
    assert_each_once(tmp_path / "eval_dev", range(1, 60))
