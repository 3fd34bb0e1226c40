"""The log of a plain directory, whose program may keep a `metrics.jsonl` of its own."""

import shutil

import pytest

import milepost as mp
from milepost.run.metrics_log import read_metrics
from milepost.storage import locate
from tests.checkpoint.mirrors import resumed_number, send
from tests.checkpoint.support import numbered

PROGRAMS_ROW = '{"step": 1, "note": "mine"}\n'


def log_steps(near, far, steps, after_opening=lambda: None):
    with mp.Checkpointer(near, mirror=far) as saver:
        after_opening()
        saver.resume(numbered(0))
        for step in steps:
            send(saver, far, step, metrics={"loss": step / 2})


def losses_in(folder):
    return [(row["step"], row["loss"]) for row in read_metrics(folder)]


def test_every_row_of_a_step_arrives_even_after_its_checkpoint(near, far, other):
    with mp.Checkpointer(near, mirror=far) as saver:
        for step in (0, 1):
            send(saver, far, step, metrics={"loss": 0.5})
            send(saver, far, step, metrics={"accuracy": 0.9})
    assert resumed_number(other, far) == 1
    assert len(read_metrics(near)) == 4
    assert read_metrics(other) == read_metrics(far) == read_metrics(near)


def test_a_programs_own_log_is_not_carried_and_its_name_stays_free_on_a_new_machine(near, far):
    file = near.path / "metrics.jsonl"

    def append_a_row():
        with file.open("a") as log:
            log.write(PROGRAMS_ROW)

    log_steps(near, far, [1, 2], append_a_row)
    shutil.rmtree(near.path)
    log_steps(near, far, [3], append_a_row)
    assert file.read_text() == PROGRAMS_ROW and not (far / "metrics.jsonl").exists()
    for side in (near, far):
        assert losses_in(side / ".milepost") == [(1, 0.5), (2, 1), (3, 1.5)]


@pytest.mark.parametrize("side", ["far", "other"])
def test_a_programs_own_log_where_the_rows_arrive_is_left_as_it_is(near, far, other, side):
    place = {"far": far, "other": other}[side]
    place.make_folder()
    (place / "metrics.jsonl").write_text(PROGRAMS_ROW)
    log_steps(near, far, [1, 2])
    log_steps(other, far, [3])
    assert (place.path / "metrics.jsonl").read_text() == PROGRAMS_ROW
    assert losses_in(place / ".milepost") == [(1, 0.5), (2, 1), (3, 1.5)]


def test_a_disk_that_returns_swaps_its_abandoned_rows_for_the_mirrors(near, far, other):
    log_steps(near, far, [1])
    with mp.Checkpointer(near) as saver:
        saver.resume(numbered(0))
        saver.save(2, numbered(2), {"loss": -1.0})
    log_steps(other, far, [2, 3])
    log_steps(near, far, [4])
    assert losses_in(near) == losses_in(far) == [(1, 0.5), (2, 1), (3, 1.5), (4, 2)]


def test_a_directory_in_an_object_store_has_its_log_carried_too(tmp_path, far):
    log_steps(locate(f"memory://{tmp_path.name}/near"), far, [1, 2])
    assert losses_in(far) == [(1, 0.5), (2, 1)]
