import itertools
import os
import shutil

import pytest

import milepost as mp
from milepost.storage.local import LocalLocation
from tests.checkpoint.disks import FailingDisk
from tests.checkpoint.mirrors import close_unsent, numbers_in, resumed_number, send_steps
from tests.checkpoint.support import litter_in, numbered_on_a_base, save

KEEP = mp.Keep(last=1)
NEVER = 1 << 60
KINDS = {"open", "write", "fsync", "rename", "unlink"}


@pytest.fixture
def each_failure(tmp_path, near, far, monkeypatch):
    """Puts both sides back as they were, and yields a disk that fails one operation later."""
    monkeypatch.setattr(LocalLocation, "parallelism", 1)

    def each_failure(**options):
        sides = [side.path for side in (near, far) if side.exists()]
        for side in sides:
            side.rename(side.with_suffix(".start"))
        failed, descriptors = set(), len(os.listdir("/proc/self/fd"))
        # The copier's idle looks shift the count, so that one sweep may step over an operation.
        for _ in range(5):
            for n in itertools.count():
                for side in (near, far):
                    shutil.rmtree(side.path, ignore_errors=True)
                for side in sides:
                    shutil.copytree(side.with_suffix(".start"), side)
                yield (disk := FailingDisk(n, **options))
                if not disk.failed:
                    break
                failed.add(disk.failed[0][0])
            if failed >= KINDS:
                break
        assert failed >= KINDS
        assert len(os.listdir("/proc/self/fd")) <= descriptors

    return each_failure


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"for_good": False, "within": "ckpt-"}, {"for_good": True}],
    ids=["once", "for good"],
)
def test_whichever_operation_fails_in_the_mirror_saves_go_on_and_a_copy_stays_whole(
    near, far, each_failure, options
):
    save(near, numbered_on_a_base(1), 1, mirror=far, keep=KEEP)
    for disk in each_failure(**options):
        try:
            save(near, numbered_on_a_base(2), 2, mirror=disk.at(far.path), keep=KEEP)
        except mp.SaveError as error:
            assert "hasn't reached the mirror" in str(error) and "Input/output" in str(error)
            assert options["for_good"] and numbers_in(far) in ([1], [1, 2])
        else:
            assert numbers_in(far)[-1] == 2
        assert numbers_in(near) == [2]
        mp.Checkpointer(far).close()
        assert litter_in(far.path) == [".milepost/history.json"]


@pytest.mark.slow
@pytest.mark.parametrize(("side", "within"), [("near", "ckpt-"), ("far", "")])
def test_whichever_operation_fails_on_an_empty_machine_it_resumes_or_hears(
    near, far, other, each_failure, side, within
):
    send_steps(other, far, [1])
    for disk in each_failure(for_good=True, within=within):
        places = {"near": near, "far": far}
        places[side] = disk.at(places[side].path)
        try:
            assert resumed_number(**places) == 1
        except (mp.SaveError, OSError) as error:
            assert "Input/output" in str(error)
            assert resumed_number(near, far) == 1
        assert numbers_in(far) == [1]


@pytest.mark.slow
def test_whichever_operation_fails_in_the_mirror_a_retired_step_stays_retired(
    near, far, each_failure
):
    send_steps(near, far, [1, 2])
    for disk in each_failure(for_good=True):
        left, disk.left = disk.left, NEVER
        saver = mp.Checkpointer(near, mirror=disk.at(far.path))
        disk.left = left
        saver.retire(mp.checkpoints(near)[1:])
        close_unsent(saver)
        assert (resumed_number(near, far), numbers_in(far)) == (1, [1])


def test_a_machine_that_failed_to_catch_up_still_overwrites_nothing(near, far, other, link):
    send_steps(near, far, [1])
    send_steps(other, far, [2])
    with pytest.raises(mp.SaveError, match="couldn't be fetched"):
        resumed_number(near, FailingDisk(0, for_good=True, within="/weights.").at(far.path))
    link.is_down = True
    saver = mp.Checkpointer(near, mirror=far, background=False)
    link.is_down = False
    with pytest.raises(mp.LockedError, match="another writer has continued"):
        while True:
            saver.save(2, numbered_on_a_base(-2))
    with pytest.raises(mp.MilepostError):
        saver.close()
    assert numbers_in(far) == [1, 2]
