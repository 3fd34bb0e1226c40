"""A Trainer's log is kept twice, so that damage to one file loses no row."""

import pytest

from milepost.run.metrics_log import COPY_NAME, FILE_NAME
from tests.support import train
from tests.tasks import regress


@pytest.mark.parametrize("name", [FILE_NAME, COPY_NAME])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda text: b"?" + text[1:]])
def test_the_next_start_repairs_either_copy_from_the_other(tmp_path, name, damage):
    train(regress, tmp_path, 8)
    file = tmp_path / "train" / name
    before = file.read_bytes()
    file.write_bytes(damage(before))
    train(regress, tmp_path)
    first, second = ((tmp_path / "train" / each).read_bytes() for each in (FILE_NAME, COPY_NAME))
    assert before and first == second and first.startswith(before)
