from types import SimpleNamespace

from milepost.run import scores
from milepost.run.results import Results
from milepost.storage import locate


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
