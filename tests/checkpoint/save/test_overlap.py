"""The writer's copy is held back here until the test allows it, which is the worst that can be."""

import threading
from functools import partial

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.checkpoint.save.snapshot import Snapshot
from milepost.checkpoint.state.parts import StateIndex
from milepost.storage.local_files import LocalWriter
from milepost.tensors import raw
from tests.checkpoint.support import assert_same, copy_of, litter_in, network, train, training
from tests.tasks import Regress
from tests.waiting import PATIENCE, wait_until


def show_a_step(saver, state):
    """Only an optimizer that has been seen to step is deferred. This step changes nothing."""
    saver.resume(state)
    for optimizer in StateIndex(state).optimizers:
        optimizer.zero_grad()
        optimizer.step()


def save(directory, state, **options):
    with mp.Checkpointer(directory, **options) as saver:
        show_a_step(saver, state)
        return saver.save(1, state).result()


@pytest.fixture
def saved_during(tmp_path, monkeypatch):
    allowed, complete = threading.Event(), Snapshot.complete
    monkeypatch.setattr(
        Snapshot, "complete", lambda self: allowed.wait(PATIENCE) and complete(self)
    )

    def saved_during(state, overlap, activity):
        with mp.Checkpointer(tmp_path, overlap=overlap) as saver:
            show_a_step(saver, state)
            future = saver.save(1, state)
            try:
                activity(saver)
            finally:
                allowed.set()
        return future.result().load()

    return saved_during


@pytest.mark.parametrize("written", ["parameter", "frozen", "buffer", "moment"])
@pytest.mark.parametrize(
    ("overlap", "deferred"),
    [("none", ()), ("auto", ()), ("optimizer", ["moment"]), ("all", ["moment", "parameter"])],
)
def test_one_element_written_through_data_fails_the_save_only_if_the_mode_defers_it(
    saved_during, tmp_path, overlap, deferred, written
):
    model = network(32)
    state = train({"model": model, "optimizer": torch.optim.Adam(model[0].parameters())})
    tensor = {
        "parameter": model[0].weight,
        "frozen": model[2].weight,
        "buffer": model[1].running_mean,
        "moment": state["optimizer"].state[model[0].bias]["exp_avg"],
    }[written]
    expected = copy_of(state)

    def write(saver):
        tensor.data.view(-1)[-2] = 99

    if written in deferred:
        with pytest.raises(mp.SaveError, match="would have mixed two steps"):
            saved_during(state, overlap, write)
        assert mp.checkpoints(tmp_path) == []
    else:
        assert_same(saved_during(state, overlap, write), expected)


def test_a_write_that_is_undone_once_it_has_been_copied_fails_the_save(tmp_path, monkeypatch):
    state, copy = train(training()), raw.copy_to_host
    weight = state["model"][0].weight

    def copy_while_swapped(address, source, *stretch):
        sign = -1 if source.data_ptr() == weight.data_ptr() else 1
        weight.data.mul_(sign)
        copy(address, source, *stretch)
        weight.data.mul_(sign)

    monkeypatch.setattr(raw, "copy_to_host", copy_while_swapped)
    with pytest.raises(mp.SaveError, match=r"model/0\.weight was written"):
        save(tmp_path, state, overlap="all")


@pytest.mark.parametrize("overlap", ["none", "optimizer", "all"])
@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.AdamW, foreach=False),
        partial(torch.optim.AdamW, foreach=True),
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.SGD, momentum=0.9, fused=True),
    ],
    ids=["plain", "foreach", "fused", "fused SGD"],
)
def test_the_optimizers_step_waits_for_the_copy(saved_during, overlap, optimizer):
    state = train(training(optimizer))
    expected = copy_of(state)
    assert_same(saved_during(state, overlap, lambda _: train(state, 2)), expected)


@pytest.mark.parametrize("overlap", ["none", "optimizer"])
def test_a_forward_pass_that_writes_through_data_mixes_no_steps(saved_during, overlap):
    def clip(layer, inputs):
        layer.weight.data.mul_(0.5)

    state = train(training())
    state["model"][0].register_forward_pre_hook(clip)
    expected = copy_of(state)
    assert_same(saved_during(state, overlap, lambda _: train(state)), expected)


def renormalising():
    model = nn.Embedding(4, 8, max_norm=0.1)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


@pytest.mark.parametrize("then_step", [False, True])
def test_a_deferred_tensor_that_is_written_fails_the_save_by_name(
    saved_during, tmp_path, then_step
):
    state = renormalising()

    def forward(saver):
        state["model"](torch.arange(4)).sum().backward()
        if then_step:
            state["optimizer"].step()

    with pytest.raises(mp.SaveError, match=r"model/weight was written .* lower overlap"):
        saved_during(state, "all", forward)
    assert (mp.checkpoints(tmp_path), litter_in(tmp_path)) == ([], [])


@pytest.mark.parametrize(("overlap", "finish"), [("optimizer", False), ("all", True)])
def test_either_advice_makes_a_renormalising_embedding_safe(saved_during, overlap, finish):
    state = renormalising()
    expected = copy_of(state)

    def forward(saver):
        if finish:
            saver.finish_copy()
        state["model"](torch.arange(4))

    assert_same(saved_during(state, overlap, forward), expected)


def test_every_optimizer_in_the_state_is_hooked_wherever_it_is_nested(saved_during):
    state = {"pairs": [train(training()), train(training())]}
    expected = copy_of(state)
    assert_same(saved_during(state, "all", lambda _: train(state["pairs"][1])), expected)


def test_a_strided_parameter_is_deferred_intact(saved_during):
    model = network()
    model[0].weight = nn.Parameter(torch.randn(3, 4).t())
    state = train(training(model=model))
    expected = copy_of(state)
    assert_same(saved_during(state, "all", lambda _: train(state)), expected)


def test_a_frozen_parameter_that_the_optimizer_lists_is_copied_at_once(saved_during):
    state = train(training(model=network(32)))
    table = state["model"][2].weight.requires_grad_(False)
    expected = copy_of(state)
    assert_same(saved_during(state, "all", lambda _: table.data[-1].add_(1)), expected)


def test_a_sparse_parameter_is_saved_with_overlap(tmp_path):
    model = nn.ParameterDict({"table": nn.Parameter(torch.eye(3).to_sparse())})
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    loaded = save(tmp_path, state, overlap="all").load()
    assert_same(loaded["model"]["table"].to_dense(), torch.eye(3))


def test_a_wrapping_optimizer_that_takes_no_hooks_is_copied_at_once(saved_during):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.inner = torch.optim.AdamW(parameters, fused=True)
            self.param_groups, self.zero_grad = self.inner.param_groups, self.inner.zero_grad
            self.state_dict, self.step = self.inner.state_dict, self.inner.step

    state = train(training(Wrapper))
    expected = copy_of(state)
    assert_same(saved_during(state, "all", lambda _: train(state)), expected)


def two_runs():
    """Two deferred parameters, each large enough to be copied and written on its own."""
    model = nn.ParameterList(torch.full((2 << 20,), number) for number in (1.0, 2.0))
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}


def test_writing_starts_during_the_copy_and_never_overtakes_it(tmp_path, monkeypatch):
    state, written, copied = two_runs(), [], []
    copy, write = raw.copy_to_host, LocalWriter.write

    def copy_the_second_late(address, source, start, size):
        if copied:
            wait_until(lambda: written)
        copy(address, source, start, size)
        copied.append(size)

    def noting_write(self, offset, data):
        written.append((offset, sum(copied)))
        write(self, offset, data)

    monkeypatch.setattr(raw, "copy_to_host", copy_the_second_late)
    monkeypatch.setattr(LocalWriter, "write", noting_write)
    checkpoint = save(tmp_path, state, overlap="all")
    assert written[0] == (0, (8 << 20) - 4096)
    assert all(done >= min(offset + (8 << 20) - 4096, 16 << 20) for offset, done in written)
    assert_same(checkpoint.load(), copy_of(state))


def test_a_copy_that_fails_while_chunks_wait_for_it_fails_the_save(tmp_path, monkeypatch):
    copy = raw.copy_to_host

    def fail_at_the_second(address, source, *stretch):
        if source[0] == 2:
            wait_until(lambda: list(tmp_path.rglob("*.safetensors")))
            raise MemoryError("no room for the copy")
        copy(address, source, *stretch)

    monkeypatch.setattr(raw, "copy_to_host", fail_at_the_second)
    with pytest.raises(mp.SaveError, match="no room for the copy"):
        save(tmp_path, two_runs(), overlap="all")
    assert (mp.checkpoints(tmp_path), litter_in(tmp_path)) == ([], [])


def fused():
    state = train(training(partial(torch.optim.AdamW, fused=True)))
    return state, state["optimizer"]


def replay(optimizer):
    """The update's kernel with no hook around it, as a replayed CUDA graph runs it."""
    weights = optimizer.param_groups[0]["params"]
    keys = "exp_avg", "exp_avg_sq", "step"
    first, second, steps = ([optimizer.state[p][key].data for p in weights] for key in keys)
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-8}
    tensors = [p.data for p in weights], [torch.ones_like(p) for p in weights], first, second, []
    torch._fused_adamw_(*tensors, steps, **settings, amsgrad=False, maximize=False)


@pytest.mark.parametrize("overlap", ["optimizer", "all"])
def test_nothing_is_deferred_for_updates_that_pass_no_hook(tmp_path, overlap):
    state, optimizer = fused()
    with mp.Checkpointer(tmp_path, overlap=overlap) as saver:
        saver.resume(state)
        for step in range(2):
            replay(optimizer)
            expected, future = copy_of(state), saver.save(step, state)
            assert saver._writer._unsettled is None
            replay(optimizer)
            assert_same(future.result().load(), expected)


def test_updates_that_stop_passing_the_hook_during_a_save_fail_it(saved_during, tmp_path):
    state, optimizer = fused()
    with pytest.raises(mp.SaveError, match="would have mixed two steps"):
        saved_during(state, "optimizer", lambda _: replay(optimizer))
    assert mp.checkpoints(tmp_path) == []


def test_a_compiled_step_waits_for_the_copy(saved_during):
    state = train(training())
    step = torch.compile(state["optimizer"].step, backend="aot_eager")
    expected = copy_of(state)

    def compiled_step(saver):
        state["model"](torch.ones(4, 3).cumsum(0)).sum().backward()
        step()

    assert_same(saved_during(state, "all", compiled_step), expected)


def test_a_loop_defers_from_its_first_save_and_closing_removes_the_hooks(tmp_path):
    state = training()
    with mp.Checkpointer(tmp_path, every=mp.Every(steps=2), overlap="optimizer") as saver:
        for step in (1, 2):
            saver.maybe_save(step, train(state))
        assert saver._writer._unsettled.snapshot.is_deferred
    optimizer = state["optimizer"]
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks


def test_by_default_an_experiment_that_resets_moments_in_its_loss_saves_one_step(
    tmp_path, monkeypatch
):
    optimizers, moments, has_reset = [], {}, threading.Event()
    complete = Snapshot.complete

    class Resetting(Regress):
        def build_optimizer(self, model):
            optimizers.append(torch.optim.Adam(model.parameters()))
            return optimizers[-1]

        def loss(self, model, batch):
            for slots in optimizers[-1].state.values():
                slots["exp_avg"].data.view(-1)[-1] = 0
            has_reset.set()
            return super().loss(model, batch)

    def note(result):
        moments[result.step] = [s["exp_avg"].clone() for s in optimizers[-1].state.values()]
        if result.step == 3:
            has_reset.clear()

    monkeypatch.setattr(Snapshot, "complete", lambda s: has_reset.wait(PATIENCE) and complete(s))
    experiment = mp.Experiment(Resetting(), steps=4, save=mp.Every(steps=3))
    with mp.Trainer(experiment, tmp_path, hooks=[note]) as trainer:
        trainer.train()
    saved = mp.Checkpoint(tmp_path / "train" / "ckpt-00000003").load()["optimizer"]
    assert_same([slots["exp_avg"] for slots in saved["state"].values()], moments[3])
