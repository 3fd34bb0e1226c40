from types import SimpleNamespace

from milepost.run import scores
from milepost.run.results import Results
from milepost.storage import locate


def test_a_score_file_that_is_not_text_has_no_scores(tmp_path):
    folder = locate(tmp_path)
    scores.write_score(folder, 2, {"loss": 1.0})
    scores.score_file(folder, 4).write(b"lo\xffss: 2.0\n")
    assert scores.latest_scores(folder) == (4, {})
    assert scores.ScoreHistory(folder).read() == {2: {"loss": 1.0}}


def test_a_list_of_processed_checkpoints_that_is_not_text_is_begun_anew(tmp_path):
    results, checkpoint = Results(locate(tmp_path)), SimpleNamespace(step=4, save_id="abc")
    (tmp_path / scores.PROCESSED).write_bytes(b"ckpt-00000002 \xff\n")
    assert not results.is_processed(checkpoint)
    results.mark_processed(checkpoint)
    assert (tmp_path / scores.PROCESSED).read_text() == "ckpt-00000004 abc\n"
