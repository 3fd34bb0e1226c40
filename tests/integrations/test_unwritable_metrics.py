"""The plug-ins' `metrics.jsonl` loses no row in silence."""

import pytest

import milepost as mp
from milepost.integrations.hosting import MetricsFile
from milepost.run.metrics_log import read_metrics
from milepost.storage import locate
from tests.checkpoint.support import numbered


def test_rows_that_the_log_refuses_fail_the_end_and_are_added_by_the_next_start(tmp_path):
    (tmp_path / "metrics.jsonl").symlink_to(tmp_path / "away/metrics.jsonl")
    log = MetricsFile(tmp_path)
    saver = mp.Checkpointer(tmp_path, listeners=[log])
    for step in (1, 2):
        log.write(step, {"loss": 1.0})
    saver.save(2, numbered(2)).result()
    assert len((tmp_path / "metrics.waiting.jsonl").read_text().splitlines()) == 2
    with pytest.raises(mp.MilepostError, match="lacks 2 rows"):
        saver.close()
    (tmp_path / "away").mkdir()
    mp.Checkpointer(tmp_path, listeners=[MetricsFile(tmp_path)]).close()
    assert [row["step"] for row in read_metrics(locate(tmp_path))] == [1, 2]
    assert not (tmp_path / "metrics.waiting.jsonl").exists()
