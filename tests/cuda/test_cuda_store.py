"""The store with tensors on a GPU."""

from threading import current_thread

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.checkpoint import CheckpointWriter, torch_image
from milepost.device import cuda
from tests import simulated_gpu
from tests.checkpoint.disks import FillingDisk, StallingDisk
from tests.checkpoint.support import assert_same, copy_of, python, resume, save, steps_in
from tests.cuda.support import OVERLAPS, keep_the_gpu_busy, step, trained
from tests.waiting import PATIENCE


@pytest.mark.parametrize("elements", [12, 24_000_000], ids=["read aside", "read in place"])
def test_tensors_of_every_layout_come_back_on_the_gpu(tmp_path, elements):
    def tensors(make):
        return {
            "plain": make(elements, device="cuda"),
            "turned": make(3, 5, device="cuda").t(),
            "one of a column": make(3, 5, device="cuda")[:1, 0],
            "scalar": make((), device="cuda"),
            "half": make(7, device="cuda", dtype=torch.bfloat16),
            "on the host": make(2),
        }

    saved, live = tensors(torch.randn), tensors(torch.zeros)
    addresses = [tensor.data_ptr() for tensor in live.values()]
    save(tmp_path, {"tensors": saved})
    keep_the_gpu_busy()
    live["plain"].fill_(7)  # Still queued when the restore begins.
    resume(tmp_path, {"tensors": live})
    assert_same(live, saved)
    assert [tensor.data_ptr() for tensor in live.values()] == addresses


def test_views_with_a_sign_of_their_own_are_saved_with_it(tmp_path):
    numbers = torch.randn(3, 5, dtype=torch.complex64, device="cuda")
    views = {"conjugate": numbers.conj(), "adjoint": numbers.mH, "negated": numbers.conj().imag}
    expected = {name: view.resolve_conj().resolve_neg().cpu() for name, view in views.items()}
    keep_the_gpu_busy()
    assert_same(save(tmp_path, {"views": views}).load()["views"], expected)


def test_a_rate_and_step_counts_on_the_gpu_stay_where_a_graph_would_read_them(tmp_path):
    model, rate = trained(8)["model"], torch.tensor(0.5, device="cuda")
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), rate, fused=True)}
    step(state)
    save(tmp_path, state)
    count = state["optimizer"].state[model[0].weight]["step"]
    rate.fill_(0.25)
    step(state)
    resume(tmp_path, state)
    assert state["optimizer"].param_groups[0]["lr"] is rate
    assert state["optimizer"].state[model[0].weight]["step"] is count
    assert (rate.item(), count.item()) == (0.5, 1)


def test_a_fresh_optimizer_gets_its_state_on_the_gpu(tmp_path):
    state, fresh = trained(8), trained(8)
    step(state)
    fresh["optimizer"].state.clear()
    save(tmp_path, state)
    resume(tmp_path, fresh)
    step(state)
    step(fresh)
    assert_same(copy_of(fresh), copy_of(state))


@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.usefixtures("_on_a_full_card_too")
def test_a_save_falls_between_queued_steps_and_the_host_waits_for_neither(tmp_path, overlap):
    state = trained()
    with mp.Checkpointer(tmp_path, overlap=overlap) as saver:
        saver.save(0, state).result()  # From here on, the optimizer's steps are seen.
        step(state)
        saver.save(0, state).result()  # The first to overlap puts the fingerprints' keys there.
        copy_of(state)  # Allocating may wait for the GPU, so torch's allocator gets its room now.
        busy = keep_the_gpu_busy()
        step(state)
        expected = copy_of(state)
        future = saver.save(1, state)
        step(state)
        assert not busy.query()
    assert_same(future.result().load(), expected)


def test_one_pinned_buffer_serves_every_save(tmp_path):
    state = trained(8)
    with mp.Checkpointer(tmp_path) as saver:
        saver.warm(state)
        buffer = saver._writer._pipeline.buffer
        memory = torch.frombuffer(buffer.view(0, buffer.size), dtype=torch.uint8)
        for number in range(3):
            saver.save(number, state).result()
            assert buffer.address == memory.data_ptr()
            assert memory.is_pinned()
    assert not memory.is_pinned()


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_a_state_larger_than_the_ring_is_saved_as_it_was(tmp_path, overlap):
    state, ring, saved = trained(4096), 32 << 20, []
    with mp.Checkpointer(tmp_path, overlap=overlap, memory=ring) as saver:
        for number in range(2):
            saved.append((copy_of(state), saver.save(number, state)))
            step(state)
        assert 0 < saver._writer._pipeline.buffer.size <= ring
    for expected, future in saved:
        assert future.result().nbytes > 5 * ring
        assert_same(future.result().load(), expected)


def test_a_buffer_that_cuda_refuses_to_pin_spoils_neither_the_save_nor_the_training(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("milepost.device.cuda._PORTABLE", 1 << 20)  # No such flag.
    state = trained(8)
    expected = copy_of(state)
    checkpoint = save(tmp_path, state)
    step(state)
    assert_same(checkpoint.load(), expected)
    assert "refused to pin" in caplog.text


def test_rng_restores_the_gpus_generator(tmp_path):
    torch.rand(5, device="cuda")
    save(tmp_path, {"rng": mp.RNG()})
    expected = torch.rand(5, device="cuda")
    resume(tmp_path, {"rng": mp.RNG()})
    assert torch.equal(torch.rand(5, device="cuda"), expected)


def test_rng_outranks_a_seed_that_was_set_before_cuda_started(tmp_path):
    torch.rand(5, device="cuda")
    save(tmp_path, {"rng": mp.RNG()})
    script = (
        "import sys, torch, milepost as mp; torch.manual_seed(99)\n"
        "mp.checkpoints(sys.argv[1])[0].restore({'rng': mp.RNG()})\n"
        "print(torch.rand(5, device='cuda').tolist())"
    )
    printed, _ = python(script, tmp_path).communicate(timeout=PATIENCE)
    assert printed.strip() == str(torch.rand(5, device="cuda").tolist())


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.AdamW(parameters, capturable=True),
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    ],
    ids=["AdamW", "SGD"],
)
@pytest.mark.skipif(bool(simulated_gpu.KIND), reason="the simulator has no graphs")
def test_a_save_between_replays_of_a_graph_shows_one_step(tmp_path, make):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8))).cuda()
    state = {"model": model, "optimizer": make(model.parameters())}
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    with mp.Checkpointer(tmp_path, overlap="all") as saver:
        saver.resume(state)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            state["optimizer"].step()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            state["optimizer"].step()
        for number in range(3):
            graph.replay()
            expected, future = copy_of(state), saver.save(number, state)
            graph.replay()
            assert_same(future.result().load(), expected)


@pytest.mark.usefixtures("_racing_on_purpose")
@pytest.mark.parametrize("is_written", [False, True])
def test_auto_overlaps_the_optimizers_state_and_notices_a_write_to_it(tmp_path, is_written):
    state, disk = trained(), StallingDisk()
    moment = state["optimizer"].state[state["model"][0].weight]["exp_avg_sq"]
    with mp.Checkpointer(disk.at(tmp_path), overlap="auto", memory=32 << 20) as saver:
        saver.save(0, state).result()
        step(state)
        expected = copy_of(state)
        disk.stall()  # The ring then fills before that moment has been copied.
        saver.save(1, state)
        moment.data[-1, -1] += is_written
        disk.release()
        if is_written:
            with pytest.raises(mp.SaveError, match="exp_avg_sq was written"):
                saver.wait()
            saver.save(2, state)
    assert steps_in(tmp_path) == [0, 2 if is_written else 1]
    if not is_written:
        assert_same(mp.checkpoints(tmp_path)[-1].load(), expected)


@pytest.mark.usefixtures("_on_a_full_card_too")
def test_a_save_that_fails_early_leaves_no_copy_on_its_way_into_the_ring(tmp_path):
    state, disk = trained(8), FillingDisk()
    with mp.Checkpointer(disk.at(tmp_path)) as saver:
        saver.save(0, state).result()
        busy, disk.full = keep_the_gpu_busy(), True
        saver.save(1, state)
        with pytest.raises(mp.SaveError, match="the disk is full"):
            saver.wait()
        disk.full = False
        assert busy.query()
        saver.save(2, state)


def test_a_pinned_tensor_that_is_still_being_filled_is_waited_for(tmp_path):
    weight, copy = torch.zeros(4, device="cuda"), torch.zeros(4, pin_memory=True)
    keep_the_gpu_busy()
    copy.copy_(weight.fill_(1), non_blocking=True)
    checkpoint = save(tmp_path, {"copy": copy})
    assert checkpoint.load()["copy"].tolist() == [1] * 4
    keep_the_gpu_busy()
    copy.copy_(weight.fill_(2), non_blocking=True)
    checkpoint.restore({"copy": copy})
    torch.cuda.synchronize()
    assert copy.tolist() == [1] * 4


def test_an_attached_file_waits_for_such_a_tensor_too(tmp_path):
    weight, copy = torch.zeros(4, device="cuda"), torch.zeros(4, pin_memory=True)
    with CheckpointWriter(tmp_path) as writer:
        attachments = writer.attach(1, is_hosted=False)
        attachments.items.append("copy.pt")
        attachments.add("copy.pt", torch_image(copy))
        keep_the_gpu_busy()
        copy.copy_(weight.fill_(1), non_blocking=True)
        writer.save(1, {"plain": {"number": 1}})
    assert torch.load(tmp_path / "ckpt-00000001/copy.pt").tolist() == [1] * 4


def test_warming_pins_in_the_background(tmp_path, monkeypatch):
    threads, pin = [], cuda.Pin
    monkeypatch.setattr(cuda, "Pin", lambda *a: threads.append(current_thread()) or pin(*a))
    with mp.Checkpointer(tmp_path) as saver:
        saver.warm(state := trained(8))
        saver.save(1, state)
    assert len(threads) == 1 and current_thread() not in threads


def test_a_step_that_could_be_captured_overlaps_as_long_as_it_is_not(tmp_path):
    """torch.compile makes an optimizer `capturable`."""
    state = trained(8)
    state["optimizer"].param_groups[0]["capturable"] = True
    with mp.Checkpointer(tmp_path, overlap="auto") as saver:
        saver.warm(state)
        expected, future = copy_of(step(state)), saver.save(1, state)
        assert saver._writer._unsettled.snapshot.is_deferred
        step(state)
    assert_same(future.result().load(), expected)


@pytest.mark.usefixtures("_racing_on_purpose")
def test_after_an_untracked_write_the_save_is_taken_again_at_a_later_step(tmp_path):
    state, disk, expected = trained(), StallingDisk(), {}
    options = {"every": mp.Every(steps=100), "overlap": "all", "memory": 16 << 20}
    with mp.Checkpointer(disk.at(tmp_path), **options) as saver:
        saver.warm(state)
        for number in range(100, 103):
            expected[number] = copy_of(step(state))
            if number == 100:
                disk.stall()  # The ring then fills before the moments have been copied.
            future = saver.maybe_save(number, state)
            for slots in state["optimizer"].state.values():
                slots["exp_avg_sq"].data.fill_(7)
            disk.release()
            saver._writer._join()
            assert bool(future) == (number < 102)
    assert steps_in(tmp_path) == [101, 102]  # The second is the loop's end.
    assert_same(mp.checkpoints(tmp_path)[0].load(), expected[101])
