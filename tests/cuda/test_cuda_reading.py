"""Restores into a GPU."""

import gc

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.checkpoint.load import tensor_reader
from tests.checkpoint.load.test_read_cache import follow, save_run
from tests.checkpoint.support import file_of, fine_tuning, flip, save
from tests.cuda.support import Average, keep_the_gpu_busy


def large():
    generator = torch.Generator().manual_seed(0)
    return {
        "dense": torch.randn(5000, 4001, generator=generator),
        "filters": torch.randn(64, 32, 3, 3, generator=generator),
        "odd": torch.randn(7, generator=generator).bfloat16(),
    }


def blank(state):
    live = {key: torch.zeros_like(value, device="cuda") for key, value in state.items()}
    return live | {"filters": live["filters"].contiguous(memory_format=torch.channels_last)}


def test_a_large_restore_goes_through_pinned_chunks_on_any_stream(tmp_path, monkeypatch):
    state, was_pinned, free = large(), [], tensor_reader.PinnedScratch._free

    def note(scratch, memory):
        was_pinned.append(torch.frombuffer(memory, dtype=torch.uint8).is_pinned())
        free(scratch, memory)

    monkeypatch.setattr(tensor_reader.PinnedScratch, "_free", note)
    checkpoint = save(tmp_path, {"part": state})
    with torch.cuda.stream(torch.cuda.Stream()):
        live = blank(state)
        checkpoint.restore({"part": live})
        assert all(torch.equal(live[key].cpu(), value) for key, value in state.items())
    assert was_pinned and all(was_pinned)


def test_no_byte_of_a_damaged_chunk_reaches_the_gpu(tmp_path):
    checkpoint = save(tmp_path, {"part": torch.ones(20 << 20)})
    flip(file_of(checkpoint, "part"))
    live = torch.zeros(20 << 20, device="cuda")
    with pytest.raises(mp.DamagedError):
        checkpoint.restore({"part": live})
    assert live[-2:].tolist() == [0, 0]


def test_a_follower_on_a_gpu_reads_again_only_what_has_changed(tmp_path):
    def spoil(step, model):
        if step == 2:
            model[1].weight.data[-1, -1].neg_()

    save_run(tmp_path)
    assert follow(tmp_path, fine_tuning()["model"].cuda(), spoil) == [True, False, True, False]


class Remembering(nn.Linear):
    last = None

    def get_extra_state(self):
        return self.last

    def set_extra_state(self, state):
        self.last = state


def holders(value):
    model = Remembering(2, 2).cuda()
    model.last, optimizer = value, torch.optim.SGD(model.parameters())
    optimizer.param_groups[0]["running"] = value
    return {"model": model, "optimizer": optimizer, "ema": Average(value), "plain": {"x": value}}


def held(state):
    group = state["optimizer"].param_groups[0]
    return state["model"].last, group["running"], state["ema"].shadow, state["plain"]["x"]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_each_new_tensor_comes_back_on_the_device_that_it_was_on(tmp_path, device):
    checkpoint = save(tmp_path, holders(torch.arange(3.0, device=device)))
    checkpoint.restore(state := holders(None))
    assert [(t.device.type, t.tolist()) for t in held(state)] == [(device, [0, 1, 2])] * 4
    assert checkpoint.load()["ema"]["shadow"].is_cpu


@pytest.mark.parametrize(
    ("placeholder", "model", "expected"),
    [(None, None, "cuda"), ("cpu", "cuda", "cuda"), ("cpu", "cpu", "cpu"), (None, "cpu", "cpu")],
)
def test_an_objects_tensors_go_where_the_model_is(tmp_path, placeholder, model, expected):
    saved = {"model": nn.Linear(1, 1).cuda(), "ema": Average(torch.ones(2, device="cuda"))}
    state = {"ema": Average(placeholder and torch.zeros((), device=placeholder))}
    state |= {"model": nn.Linear(1, 1, device=model)} if model else {}
    save(tmp_path, saved).restore(state)
    assert (state["ema"].shadow.device.type, state["ema"].shadow.tolist()) == (expected, [1, 1])


def test_an_object_that_has_moved_to_the_gpu_gets_its_tensors_there(tmp_path):
    average = Average(torch.zeros(2, device="cuda"))
    save(tmp_path, {"ema": Average(torch.ones(2))}).restore({"ema": average})
    assert (average.shadow.is_cuda, average.shadow.tolist()) == (True, [1, 1])


def test_an_object_gets_on_the_cpu_what_the_gpu_has_no_room_for(tmp_path):
    gc.collect()
    torch.cuda.empty_cache()
    size = (8 << 20) + torch.cuda.memory_reserved() // 4  # No gap in torch's cache can take it.
    average = Average(torch.ones(size, device="cuda"))
    checkpoint = save(tmp_path, {"ema": average})
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        checkpoint.restore({"ema": average})
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert average.shadow.is_cpu and average.shadow.eq(1).all()


class Collecting(nn.Linear):
    """Keeps a list in its state dict, as torchmetrics does, and replaces a buffer as it loads."""

    def __init__(self):
        super().__init__(1, 1, device="cuda")
        self.register_buffer("grown", torch.zeros(1, device="cuda"))
        self.seen = []

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state["seen"] = list(self.seen)

    def _load_from_state_dict(self, state, *rest):
        self.seen, self.grown = state.pop("seen"), state["grown"]
        super()._load_from_state_dict(state, *rest)


def test_a_modules_own_loader_gets_tensors_on_the_gpu(tmp_path):
    saved, live = Collecting(), Collecting()
    saved.seen, saved.grown = [torch.ones(2, device="cuda")], torch.ones(3, device="cuda")
    save(tmp_path, {"model": saved}).restore({"model": live})
    assert [(t.is_cuda, t.tolist()) for t in (*live.seen, live.grown)] == [
        (True, [1, 1]),
        (True, [1, 1, 1]),
    ]


def test_a_generator_of_the_gpu_is_restored(tmp_path):
    state = {"own": {"generator": torch.Generator("cuda").manual_seed(5)}}
    checkpoint = save(tmp_path, state)
    expected = torch.rand(3, device="cuda", generator=state["own"]["generator"]).tolist()
    checkpoint.restore(state)
    assert torch.rand(3, device="cuda", generator=state["own"]["generator"]).tolist() == expected


def test_a_restore_in_place_waits_for_what_any_stream_has_queued(tmp_path, monkeypatch):
    """It is too small for pinned chunks, whose release would wait for the GPU by chance."""
    monkeypatch.setattr("milepost.checkpoint.load.restoration._ALL_OR_NOTHING_BYTES", 0)
    checkpoint = save(tmp_path, {"part": torch.ones(8)})
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_the_gpu_busy()
        live = torch.zeros(8, device="cuda")
    checkpoint.restore({"part": live})
    torch.cuda.synchronize()
    assert live.tolist() == [1] * 8
