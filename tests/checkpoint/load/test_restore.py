import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import milepost as mp
from tests.checkpoint.disks import CountingDisk
from tests.checkpoint.support import (
    assert_same,
    copy_of,
    network,
    resume,
    save,
    train,
    training,
)


@pytest.mark.parametrize("steps_taken", [0, 1], ids=["fresh", "used"])
@pytest.mark.parametrize(
    "optimizer",
    [
        torch.optim.AdamW,
        partial(torch.optim.Adam, fused=True, amsgrad=True),
        partial(torch.optim.Adam, lr=torch.tensor(0.01)),
        partial(torch.optim.SGD, momentum=0.9),
        torch.optim.Adafactor,
        torch.optim.NAdam,
    ],
    ids=["AdamW", "fused", "tensor rate", "SGD", "Adafactor", "NAdam"],
)
def test_training_goes_on_bit_for_bit_after_a_resume(tmp_path, optimizer, steps_taken):
    def build():
        state = training(copy.deepcopy(optimizer))
        return state | {"schedule": torch.optim.lr_scheduler.StepLR(state["optimizer"], 2)}

    def advance(state, steps):
        for _ in range(steps):
            train(state)["schedule"].step()
        return state

    first, second = advance(build(), 3), advance(build(), steps_taken)
    save(tmp_path, first, step=3)
    addresses = [parameter.data_ptr() for parameter in second["model"].parameters()]
    assert resume(tmp_path, second) == 3
    assert [parameter.data_ptr() for parameter in second["model"].parameters()] == addresses
    assert_same(copy_of(advance(second, 2)), copy_of(advance(first, 2)))


def test_settings_that_a_loop_fills_in_place_still_reach_the_optimizer_after_a_resume(tmp_path):
    def run(directory, steps):
        rate, beta = torch.tensor(0.1), torch.tensor(0.9)
        torch.manual_seed(0)
        model = network()
        groups = [{"params": layer.parameters()} for layer in model]
        optimizer = torch.optim.Adam(groups, rate, (beta, torch.tensor(0.99)))
        state = {"model": model, "optimizer": optimizer}
        for _ in range(resume(directory, state), steps):
            train(state)
            rate.mul_(0.5)
            beta.mul_(0.9)
        save(directory, state, steps)
        return copy_of(state)

    run(tmp_path / "resumed", 2)
    assert_same(run(tmp_path / "resumed", 5), run(tmp_path / "straight", 5))


def test_groups_that_share_a_rate_only_here_get_their_own_rates_back(tmp_path):
    def build(first, second):
        model = network()
        groups = [
            {"params": model[n].parameters(), "lr": lr} for n, lr in [(0, first), (2, second)]
        ]
        return {"model": model, "optimizer": torch.optim.SGD(groups)}

    save(tmp_path, build(torch.tensor(0.5), torch.tensor(0.25)))
    live = build(*[torch.tensor(1.0)] * 2)
    resume(tmp_path, live)
    assert [group["lr"].item() for group in live["optimizer"].param_groups] == [0.5, 0.25]


def test_a_step_count_is_restored_where_a_captured_graph_would_read_it(tmp_path):
    state = train(training())
    save(tmp_path, state)
    count = train(state)["optimizer"].state[state["model"][0].weight]["step"]
    resume(tmp_path, state)
    assert state["optimizer"].state[state["model"][0].weight]["step"] is count
    assert count == 1


def test_a_lazy_model_and_its_optimizer_are_built_by_the_restore(tmp_path):
    first = train(training())
    lazy = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    second = dict(reversed(training(model=lazy).items()))
    save(tmp_path, first).restore(second)
    assert_same(copy_of(train(second)["model"]), copy_of(train(first)["model"]))


def test_a_model_saved_while_lazy_stays_lazy_and_fills_no_built_one(tmp_path):
    checkpoint = save(tmp_path, training(model=nn.LazyLinear(2)), overlap="all")
    state = training(model=nn.LazyLinear(2))
    checkpoint.restore(state)
    assert state["model"].has_uninitialized_params()
    with pytest.raises(mp.MismatchError, match=r"model\.weight has no values there"):
        checkpoint.restore({"model": nn.Linear(3, 2)})


def test_optimizer_state_follows_parameters_by_name_whatever_their_order(tmp_path):
    def build(order):
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        groups = [{"params": [*layer.parameters()][::order]} for layer in model][::order]
        return {"model": model, "optimizer": torch.optim.Adam(groups)}

    first, second = build(1), build(-1)
    first["optimizer"].param_groups[0]["lr"] = 0.5
    save(tmp_path, train(first)).restore(second)
    assert_same(copy_of(train(second, 2)["model"]), copy_of(train(first, 2)["model"]))


def test_float32_moments_of_bfloat16_weights_are_not_rounded(tmp_path):
    first, second = (training(model=nn.Linear(1, 1, dtype=torch.bfloat16)) for _ in range(2))
    slots = {"step": torch.tensor(1.0), "exp_avg": torch.tensor([1.0001]), "kind": "master"}
    first["optimizer"].state[first["model"].bias] = slots
    save(tmp_path, first).restore(second)
    assert_same(second["optimizer"].state[second["model"].bias], slots)


def test_a_single_part_is_restored_without_reading_the_others(tmp_path):
    state, model, disk = train(training()), network(), CountingDisk()
    checkpoint = mp.Checkpoint(disk.at(save(tmp_path, state).path))
    checkpoint.restore({"model": model})
    assert_same(checkpoint.load("model"), {"model": copy_of(model)})
    assert_same(copy_of(model), copy_of(state["model"]))
    assert set(disk.bytes_read) == {"manifest", "model"}
    with pytest.raises(mp.MismatchError, match=r"no part 'modle'.* Did you mean model\?"):
        checkpoint.load("modle")


def test_dicts_lists_tensors_and_arrays_are_restored_in_place(tmp_path):
    saved = {
        "log": {"losses": [1.0, 2.0], "pair": (torch.ones(2), 3), "grown": torch.ones(3)},
        "array": np.arange(3),
    }
    losses, tensor, array = [9.0], torch.zeros(2), np.zeros(3, int)
    log = {"stale": 1, "pair": (tensor, 0), "losses": losses, "grown": torch.empty(0)}
    save(tmp_path, saved).restore({"log": log, "array": array})
    assert_same({"log": log, "array": array}, saved)
    assert log["losses"] is losses and log["pair"][0] is tensor


def test_a_modules_extra_state_and_load_hooks_are_honoured(tmp_path):
    class Tagged(nn.Linear):
        tag = None

        def get_extra_state(self):
            return {"tag": self.tag}

        def set_extra_state(self, state):
            self.tag = state["tag"]

    first, second, loads = Tagged(1, 1), Tagged(1, 1), []
    first.tag = ("a", torch.ones(2))
    second.register_load_state_dict_post_hook(lambda *_: loads.append(1))
    save(tmp_path, {"model": first}).restore({"model": second})
    assert_same((second.tag, second.weight, loads), (first.tag, first.weight, [1]))


def compile_a_layer(model):
    model[0] = torch.compile(model[0], backend="eager")
    return model


WRAPPERS = {
    "plain": lambda model: model,
    "compiled": partial(torch.compile, backend="eager"),
    "parallel and compiled": lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
    "one layer compiled": compile_a_layer,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_keys_match_across_wrappers(tmp_path, wrap):
    plain = train(training())
    wrapped = training(model=wrap(network()))
    save(tmp_path / "plain", plain).restore(wrapped)
    assert_same(save(tmp_path / "wrapped", wrapped).load(), copy_of(plain))
    model = network()
    save(tmp_path / "dict", {"model": wrapped["model"].state_dict()}).restore({"model": model})
    assert_same(copy_of(model), copy_of(plain["model"]))


def with_optimizer(make):
    model = network()
    return {"model": model, "optimizer": make(model)}


def tied_network():
    model = network()
    model[1].bias = model[0].bias
    return model


MISFITS = {
    r"model\.0\.weight is \[4, 3\] there and \[8, 3\] here.* more": lambda: training(
        model=network(8)
    ),
    "float32 there and float64 here": lambda: {"model": network().double()},
    r"model\.3\.weight is here but not there": lambda: {"model": network().append(nn.PReLU())},
    r"model\.2\.weight is there but not here": lambda: {"model": network()[:2]},
    "^Nothing to load": lambda: {"model": nn.Linear(3, 4)},
    "separate there and tied here": lambda: {"model": tied_network()},
    "AdamW there and SGD here": lambda: training(torch.optim.SGD),
    "has 6 parameters there and 2 here": lambda: with_optimizer(
        lambda model: torch.optim.AdamW(model[0].parameters())
    ),
    "groups its parameters differently": lambda: with_optimizer(
        lambda model: torch.optim.AdamW([{"params": layer.parameters()} for layer in model])
    ),
    "has no part 'ema'": lambda: training() | {"ema": network()},
    "can't be restored into this list": lambda: training() | {"optimizer": []},
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_misfit_is_named_changes_nothing_and_falls_back_to_no_older_step(tmp_path, message):
    state = MISFITS[message]()
    before = copy_of(state)
    save(tmp_path, MISFITS[message](), step=1)
    save(tmp_path, train(training()), step=2)
    with pytest.raises(mp.MismatchError, match=message):
        resume(tmp_path, state)
    assert_same(copy_of(state), before)


def test_a_model_nested_only_here_is_not_dropped_in_silence(tmp_path):
    checkpoint = save(tmp_path, {"models": {"a": network()}})
    with pytest.raises(mp.MismatchError, match=r"models\.b is here but not there"):
        checkpoint.restore({"models": {"a": network(), "b": network()}})


def test_an_object_that_rejects_its_state_is_named(tmp_path):
    class Sampler:
        def state_dict(self):
            return {"position": 1}

        def load_state_dict(self, state):
            self.epoch = state["epoch"]

    with pytest.raises(mp.MismatchError, match=r"loading sampler failed with KeyError\('epoch'\)"):
        save(tmp_path, {"sampler": Sampler()}).restore({"sampler": Sampler()})


def test_the_state_can_be_built_from_the_checkpoint(tmp_path):
    saved, built = {"model": network(9), "shape": {"width": 9}}, {}

    def build(checkpoint):
        built["model"] = network(checkpoint.load("shape")["shape"]["width"])
        return built

    save(tmp_path, saved, step=4)
    assert resume(tmp_path, build) == 4
    assert_same(copy_of(built["model"]), copy_of(saved["model"]))
