import shutil
import time

import pytest
import torch
import torch.distributed as dist

import milepost as mp
from tests.checkpoint.disks import WatchedDisk
from tests.checkpoint.support import file_of, flip, steps_in
from tests.ranks import run_ranks


def own_state(number):
    return {"own": {"values": torch.full((3,), number + dist.get_rank())}}


def move_and_mend(folder):
    def resume():
        state = own_state(0)
        with mp.Checkpointer(folder / "second", mirror=folder / "far") as saver:
            return saver.resume(state), state["own"]["values"].tolist()

    with mp.Checkpointer(folder / "first", mirror=folder / "far") as saver:
        saver.save(1, own_state(10))
    results = [resume()]
    if dist.get_rank() == 0:
        flip(file_of(mp.checkpoints(folder / "second")[0], "own", rank=1))
    results.append(resume())
    with pytest.raises(mp.SaveError, match="can't be opened"):
        mp.Checkpointer(folder / "third", mirror=folder / "unmounted/far")
    return results


def test_ranks_resume_from_the_mirror_together(tmp_path):
    assert run_ranks(2, move_and_mend, tmp_path) == [[(1, [10] * 3)] * 2, [(1, [11] * 3)] * 2]


def with_a_disk_for_each_pair(folder):
    disk, frozen = folder / f"node{dist.get_rank() // 2}", torch.nn.Linear(600, 600)
    frozen.requires_grad_(False)
    resumed, written = [], []
    for step in (1, 4, 7):
        state = own_state(0) | {"model": frozen}
        with mp.Checkpointer(disk, mirror=folder / "far") as saver:
            resumed.append((saver.resume(state), state["own"]["values"][0].item()))
            for at in range(step, step + 3):
                saved = saver.save(at, own_state(10 * at) | {"model": frozen}).result()
            written.append(saved.new_bytes)
        dist.barrier()
        if step == 4 and dist.get_rank() % 2 == 0:
            shutil.rmtree(disk)
        dist.barrier()
    refusal = pytest.raises(mp.UsageError, match=r"doesn't show on rank 2; 3.*give a mirror")
    with refusal, mp.Checkpointer(disk) as saver:
        saver.resume(state)
    return resumed, written


@pytest.mark.slow
def test_each_node_can_have_a_disk_of_its_own_and_lose_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MILEPOST_HEARTBEAT_SECONDS", "1,4")
    for rank, (resumed, written) in enumerate(run_ranks(4, with_a_disk_for_each_pair, tmp_path)):
        assert resumed == [(0, rank), (3, 30 + rank), (6, 60 + rank)]
        assert max(written) < 100_000
    mp.checkpoints(tmp_path / "far")[-1].verify()
    assert steps_in(tmp_path / "far")[-1] == steps_in(tmp_path / "node0")[-1] == 9
    assert not list((tmp_path / "node1").rglob("*.safetensors"))


def with_a_late_view(folder, looks):
    """The second rank doesn't see the newest checkpoint in its first `looks`."""
    from milepost.checkpoint.directory import recovery

    with mp.Checkpointer(folder) as saver:
        for step in (1, 2):
            saver.save(step, own_state(10 * step))
    real, left = recovery.checkpoint_at, [looks * dist.get_rank()]

    def late(root, step):
        left[0] -= 1
        return None if step == 2 and left[0] >= 0 else real(root, step)

    recovery.checkpoint_at = late
    try:
        with mp.Checkpointer(folder) as saver:
            return saver.resume(own_state(0))
    except mp.MilepostError as error:
        return str(error)


def test_ranks_that_see_different_checkpoints_look_again_and_then_say_so(tmp_path, monkeypatch):
    assert run_ranks(2, with_a_late_view, tmp_path / "late", 2) == [2, 2]
    monkeypatch.setenv("MILEPOST_HEARTBEAT_SECONDS", "1,4")
    for message in run_ranks(2, with_a_late_view, tmp_path / "blind", 10**9):
        assert "ckpt-00000002: rank 0 sees save" in message and "rank 1 sees none" in message
    assert steps_in(tmp_path / "blind") == [1, 2]


def stop_with_a_slow_mirror(folder):
    def dawdle(operation, path, *_):
        time.sleep(0.5 * (operation == "rename" and "ckpt-" in path))

    saver = mp.Checkpointer(folder / "near", mirror=WatchedDisk(dawdle).at(folder / "far"))
    saver.save(1, own_state(0))
    saver.close(outcome="stopped")
    return steps_in(folder / "far")


def test_after_a_stop_no_rank_leaves_before_the_mirror_has_the_last_step(tmp_path):
    assert run_ranks(2, stop_with_a_slow_mirror, tmp_path) == [[1], [1]]
