import os
import shutil

import pytest

import milepost as mp
from tests.checkpoint.disks import quick
from tests.checkpoint.support import (
    assert_same,
    file_of,
    flip,
    number_in,
    numbered,
    resume,
    save,
    save_steps,
    steps_in,
)


def replace_with_pipe(file):
    file.unlink()
    os.mkfifo(file)


HARMS = {
    "last byte flipped": flip,
    "first byte flipped": lambda file: flip(file, 0),
    "truncated": lambda file: os.truncate(file, file.stat().st_size - 1),
    "emptied": lambda file: os.truncate(file, 0),
    "extended": lambda file: os.truncate(file, file.stat().st_size + 1),
    "missing": os.unlink,
    "a pipe": replace_with_pipe,
}


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
@pytest.mark.parametrize("target", ["manifest.json", "progress.*"])
def test_damage_is_named_set_aside_whole_and_resumed_past(tmp_path, caplog, harm, target):
    newest, state = save_steps(tmp_path, [1, 2])[-1], numbered(0)
    (file,) = newest.path.glob(target)
    harm(file)
    remains = sorted(os.listdir(newest.path))
    listed = mp.checkpoints(tmp_path)[-1]
    for read in (listed.verify, listed.load, lambda: listed.restore(state), newest.verify):
        with pytest.raises(mp.DamagedError, match=f"ckpt-00000002/{file.name} is damaged"):
            read()
    assert_same(state, numbered(0))
    with mp.Checkpointer(tmp_path, keep=mp.Keep(last=2)) as saver:
        assert saver.resume(state) == saver.resumed.step == 1
        assert_same(state, numbered(1))
        saver.save(3, numbered(3))
    (aside,) = tmp_path.glob("damaged-ckpt-00000002-*")
    assert sorted(os.listdir(aside)) == remains
    assert file.name in caplog.text and aside.name in caplog.text
    assert steps_in(tmp_path) == [1, 3]


def test_no_byte_of_a_checkpoint_is_unguarded(tmp_path):
    folder = save(quick(tmp_path), {"weights": numbered(1)["weights"]}).path
    for file in folder.iterdir():
        size = file.stat().st_size
        for offset in (o for o in range(size) if o < 700 or o > size - 40 or o % 97 == 0):
            flip(file, offset, 1 << offset % 8)
            with pytest.raises(mp.DamagedError, match=file.name):
                mp.Checkpoint(folder).load()
            flip(file, offset, 1 << offset % 8)


def test_verify_names_every_damaged_file(tmp_path):
    checkpoint = save(tmp_path, numbered(1))
    files = [file_of(checkpoint, part) for part in checkpoint.parts]
    for file in files:
        flip(file)
    with pytest.raises(mp.DamagedError) as caught:
        checkpoint.verify()
    assert all(file.name in str(caught.value) for file in files)


def test_a_damaged_score_is_no_score_and_verify_names_it(tmp_path):
    checkpoint = save(tmp_path, numbered(1))
    checkpoint.record("eval", {"loss": 0.25})
    (file,) = checkpoint.path.glob("scores.*")
    file.write_text(file.read_text().replace("0.25", "0.05"))
    assert checkpoint.scores == {}
    with pytest.raises(mp.DamagedError, match=file.name):
        checkpoint.verify()
    assert resume(tmp_path, numbered(0)) == 1


def test_with_every_checkpoint_damaged_no_start_is_ever_a_fresh_one(tmp_path):
    for checkpoint in save_steps(tmp_path, [1, 2]):
        flip(file_of(checkpoint, "weights"))
    for _ in range(2):
        with pytest.raises(mp.DamagedError, match=r"(?s)No checkpoint .* intact.*00002.*00001"):
            resume(tmp_path, numbered(0))


def test_a_directory_with_only_set_aside_checkpoints_is_not_a_fresh_one(tmp_path):
    older, newer = save_steps(tmp_path, [1, 2])
    flip(file_of(newer, "weights"))
    resume(tmp_path, numbered(0))
    shutil.rmtree(older.path)
    with pytest.raises(mp.DamagedError, match="was set aside as damaged"):
        resume(tmp_path, numbered(0))


def test_saving_over_a_damaged_manifest_sets_the_remains_aside(tmp_path):
    flip(save(tmp_path, numbered(1)).path / "manifest.json")
    assert number_in(save(tmp_path, numbered(2))) == 2
    assert len(list(tmp_path.glob("damaged-*/*"))) == 3


def test_a_folder_renamed_to_another_step_is_not_believed(tmp_path):
    save(tmp_path, numbered(1)).path.rename(tmp_path / "ckpt-00000009")
    with pytest.raises(mp.DamagedError, match="it is of step 1"):
        resume(tmp_path, numbered(0))


def test_a_deleted_checkpoint_has_vanished_and_is_not_damaged(tmp_path):
    first, _ = save_steps(tmp_path, [1, 2], keep=mp.Keep(last=1))
    for use in (first.load, first.verify, lambda: first.record("eval", {"loss": 1})):
        with pytest.raises(mp.VanishedError, match="watch"):
            use()
    assert not first.path.exists()
