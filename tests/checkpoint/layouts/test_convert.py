"""`milepost convert`, and going on from what it makes."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import milepost as mp
from tests.checkpoint.support import assert_same, save
from tests.support import command, differences, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

DATA = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Copy(mp.Task):
    lr: float = 0.01
    milestone: int = 6
    is_loader: bool = True

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def build_optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=self.lr)

    def build_schedule(self, optimizer, steps):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, self.milestone])

    def build_data(self, split):
        return mp.Loader(DATA, 8) if self.is_loader else list(DATA.split(8))

    def loss(self, model, batch):
        return (model(batch) - batch).square().mean()


def build(optimize=None):
    model = Copy().build_model()
    optimizer = (optimize or Copy().build_optimizer)(model)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": Copy().build_schedule(optimizer, 9),
    }


def run(state, first, last):
    for step in range(first, last):
        state["optimizer"].zero_grad()
        Copy().loss(state["model"], DATA.split(8)[step % 3]).backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return state["model"].state_dict()


def convert(folder, kind="torch", optimize=None, options=()):
    """Converts step 4 into `folder/train`, and returns the source's own weights at step 9."""
    state = build(optimize)
    run(state, 0, 4)
    saved = {f"{name}_state_dict": part.state_dict() for name, part in state.items()} | {"step": 4}
    if kind == "dcp by name":
        named = get_state_dict(state["model"], state["optimizer"])
        saved["model_state_dict"], saved["optimizer_state_dict"] = named
    if kind == "torch":
        torch.save(saved, folder / "source")
    else:
        dcp.save(saved, checkpoint_id=folder / "source", no_dist=True)
    assert command("convert", folder / "source", folder / "train", *options) == 0
    return run(state, 4, 9)


def go_on(folder, optimize=None):
    state = build(optimize)
    with mp.Checkpointer(folder / "train") as saver:
        return run(state, saver.resume(state), 9)


@pytest.mark.parametrize("kind", ["torch", "dcp", "dcp by name"])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_checkpointer_goes_on_as_the_source_does(tmp_path, monkeypatch, kind, is_large):
    if is_large:
        monkeypatch.setattr("milepost.checkpoint.conversion._HELD_BYTES", 0)
    expected = convert(tmp_path, kind)
    assert command("verify", tmp_path) == 0
    assert_same(go_on(tmp_path), expected)


@pytest.mark.parametrize(
    ("kind", "is_loader"), [("torch", True), ("torch", False), ("dcp by name", True)]
)
def test_a_trainer_goes_on_as_the_source_does_and_resumes_after_that(tmp_path, kind, is_loader):
    expected = convert(tmp_path, kind)
    experiment = mp.Experiment(Copy(is_loader=is_loader), 9)
    assert [result.step for result in train(experiment, tmp_path, 1)] == [5]
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train()
        assert_same(trainer.model.state_dict(), expected)


@pytest.mark.parametrize("task", [Copy(lr=0.5), Copy(milestone=3)])
def test_a_trainer_with_other_rates_is_refused_unless_that_is_allowed(tmp_path, task):
    convert(tmp_path)
    with pytest.raises(mp.UsageError, match=r"optimizer's lr was 0\.001 and is now"):
        mp.Trainer(mp.Experiment(task, 9), tmp_path)
    with mp.Trainer(mp.Experiment(task, 9), tmp_path, allow_change=["optimizer"]) as trainer:
        expected = 0.05 if task.lr == 0.5 else 0.0001
        assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(expected)


class OnPlateaus(Copy):
    def build_schedule(self, optimizer, steps):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)


def test_a_plateau_goes_on_from_the_rate_that_the_source_had_reached(tmp_path):
    convert(tmp_path)
    experiment = mp.Experiment(OnPlateaus(lr=0.001), 9, eval=mp.Evaluation(every_steps=3))
    with pytest.raises(mp.MismatchError, match="no state of ReduceLROnPlateau"):
        mp.Trainer(experiment, tmp_path)
    with mp.Trainer(experiment, tmp_path, allow_change=["code"]) as trainer:
        trainer.train()
        # The score at step 6 is its first, and that at step 9 is no better.
        assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.0001)


def test_a_trainer_does_not_pass_over_one_that_was_converted_into_the_runs_own_folder(tmp_path):
    convert(tmp_path)
    with pytest.raises(mp.UsageError, match="Move it into"):
        mp.Trainer(mp.Experiment(Copy(), 9), tmp_path / "train")
    assert [checkpoint.step for checkpoint in mp.checkpoints(tmp_path / "train")] == [4]


def backwards(model):
    return torch.optim.AdamW([*model[2].parameters(), *model[0].parameters()], lr=0.01)


def named(model):
    return torch.optim.AdamW(model.named_parameters(), lr=0.01)


@pytest.mark.parametrize(("kind", "source"), [("dcp by name", None), ("torch", named)])
def test_state_that_has_names_reaches_its_parameters_in_any_order(tmp_path, kind, source):
    expected = convert(tmp_path, kind, source)
    assert_same(go_on(tmp_path, backwards), expected)


def groups(*layers):
    return lambda m: torch.optim.AdamW([{"params": m[n].parameters()} for n in layers], lr=0.01)


@pytest.mark.parametrize(
    ("source", "optimize", "message"),
    [
        (None, backwards, "2.weight comes before model.0.weight.*--same-order"),
        (groups(0, 2), groups(2, 0), "could be swapped"),
        (None, groups(0, 2), r"groups of \[4\] parameters, and this one has \[2, 2\]"),
        (
            None,
            lambda m: torch.optim.AdamW([m[0].bias, m[0].weight, m[2].bias, m[2].weight]),
            r"parameter 0 is \[4, 4\] there and \[4\] here",
        ),
        (None, lambda m: torch.optim.SGD(m.parameters()), "another kind than this SGD"),
        (None, lambda m: torch.optim.RAdam(m.parameters()), "another kind than this RAdam"),
        (None, lambda m: torch.optim.Adam(m.parameters()), "decoupled_weight_decay is True"),
    ],
)
def test_state_that_may_be_for_other_parameters_is_refused(tmp_path, source, optimize, message):
    convert(tmp_path, optimize=source)
    with pytest.raises(mp.MismatchError, match=message):
        go_on(tmp_path, optimize)


def test_a_model_that_now_lists_its_layers_in_another_order_is_noticed(tmp_path):
    convert(tmp_path)
    model = nn.ModuleDict({"2": nn.Linear(4, 4), "0": nn.Linear(4, 4)})
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with pytest.raises(mp.MismatchError, match="could be swapped"):
        mp.checkpoints(tmp_path / "train")[0].restore(state)


def test_an_unusual_order_is_taken_on_the_users_word(tmp_path):
    expected = convert(tmp_path, optimize=backwards, options=["--same-order"])
    assert_same(go_on(tmp_path, backwards), expected)


def test_a_scheduler_that_has_lost_an_object_is_refused(tmp_path):
    state = build()
    torch.save({"scheduler": state["scheduler"].state_dict() | {"shape": print}}, tmp_path / "s.pt")
    with pytest.raises(mp.MismatchError, match=r"scheduler\.shape was a builtins\.print"):
        mp.Checkpoint(tmp_path / "s.pt").restore({"scheduler": state["scheduler"]})


def test_weights_alone_need_a_step_and_are_only_a_warm_start_for_a_trainer(tmp_path, capsys):
    weights = Copy().build_model().state_dict()
    torch.save(weights, tmp_path / "w.pt")
    assert command("convert", tmp_path / "w.pt", tmp_path / "train") == 2
    assert "--step N" in capsys.readouterr().err and not (tmp_path / "train").exists()
    assert command("convert", tmp_path / "w.pt", tmp_path / "train", "--step", 3) == 0
    with pytest.raises(mp.MismatchError, match=r"no optimizer.*init_from"):
        mp.Trainer(mp.Experiment(Copy(), 9), tmp_path)
    for name, source in (("a", "train"), ("b", "w.pt")):
        train(mp.Experiment(Copy(), 2, init_from=tmp_path / source), tmp_path / name)
    assert differences(tmp_path / "a", tmp_path / "b") == []


def test_nothing_is_overwritten_and_no_damage_is_sealed(tmp_path, capsys):
    convert(tmp_path)
    before = mp.checkpoints(tmp_path / "train")
    assert command("convert", tmp_path / "source", tmp_path) == 2
    assert command("convert", tmp_path / "train", tmp_path / "new") == 2
    assert mp.checkpoints(tmp_path / "train") == before
    torch.save({"w": torch.full([9], 7, dtype=torch.uint8)}, tmp_path / "step_1.pt")
    data = (tmp_path / "step_1.pt").read_bytes()
    (tmp_path / "step_1.pt").write_bytes(data.replace(b"\7" * 9, b"\7" * 8 + b"\6"))
    assert command("convert", tmp_path / "step_1.pt", tmp_path / "new") == 2
    assert "model.w doesn't match its checksum" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "form", ["", "train", "train/ckpt-00000002", "train/ckpt-00000002/manifest.json"]
)
def test_a_warm_start_and_a_sidecar_take_the_same_forms(tmp_path, form):
    with mp.Trainer(mp.Experiment(Copy(), 2), tmp_path / "run") as source:
        source.train()
    place, task = tmp_path / "run" / form, Copy()
    evaluator = mp.SidecarEvaluator(task.build_model(), [DATA], place, evaluate=task.loss)
    evaluator.start()
    with mp.Trainer(mp.Experiment(task, 1, init_from=place), tmp_path / "next") as trainer:
        for model in (evaluator.model, trainer.model):
            assert_same(model.state_dict(), source.model.state_dict())


def test_lightnings_sharded_layout_is_read_and_its_count_of_steps_doubted(tmp_path, capsys):
    state = build()
    run(state, 0, 1)
    weights, moments = get_state_dict(state["model"], state["optimizer"])
    saved = {"state_dict": weights, "optimizer_0": moments, "optimizer_1": moments}
    dcp.save(saved, checkpoint_id=tmp_path / "a.ckpt", no_dist=True)
    torch.save({"global_step": 2, "loops": {"fit_loop": {}}}, tmp_path / "a.ckpt/meta.pt")
    assert command("convert", tmp_path, tmp_path / "train") == 2
    assert "counts a step for each" in capsys.readouterr().err
    assert command("convert", tmp_path, tmp_path / "train", "--step", 1) == 0
    assert len(mp.checkpoints(tmp_path / "train")[0].load("optimizer")["optimizer"]) == 2


def test_checkpoints_are_found_in_lightnings_newest_default_folder(tmp_path):
    task = Copy()
    for version, step in ((9, 5), (10, 3)):
        folder = tmp_path / f"lightning_logs/version_{version}/checkpoints"
        save(folder, {"model": task.build_model()}, step)
    evaluator = mp.SidecarEvaluator(task.build_model(), [DATA], tmp_path, evaluate=task.loss)
    evaluator.start()
    assert evaluator.step == 3


def test_a_sidecar_that_is_made_before_its_run_finds_it(tmp_path):
    task = Copy()
    evaluator = mp.SidecarEvaluator(task.build_model(), [DATA], tmp_path, evaluate=task.loss)
    train(mp.Experiment(task, 2), tmp_path)
    evaluator.start()
    assert evaluator.step == 2
