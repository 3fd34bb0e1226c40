"""Meshes of several dimensions, and models that are built on the meta device, on four ranks."""

import threading
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, DistributedSampler

import milepost as mp
from milepost.checkpoint.load import restoration
from milepost.experiment.builders import mesh_shape
from milepost.runtime.distributed import Ranks
from tests.ranks import run_ranks
from tests.support import command, differences, saved, train, train_until_crash
from tests.tasks import Points, Regress


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(width, 10), nn.Linear(10, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.down(self.up(x).tanh()))


class Net(nn.Module):
    """It has a tied weight, a buffer that isn't saved, and one that is built with its values."""

    def __init__(self, width, depth, dropout):
        super().__init__()
        self.first, self.again = nn.Linear(4, width), nn.Linear(4, width)
        self.again.weight = self.first.weight
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(depth)))
        self.head = nn.Linear(width, 1)
        self.register_buffer("scale", torch.empty(width), persistent=False)
        self.register_buffer("shift", torch.full((1,), 0.25, device="cpu"))

    def forward(self, x):
        return self.head(self.blocks(self.first(x) * self.scale + self.again(x))) + self.shift


@dataclass(frozen=True)
class Empty(Regress):
    width: int = 6
    depth: int = 2
    dropout: float = 0.0
    count: int = 13

    def build_model(self):
        with torch.device("meta"):
            return Net(self.width, self.depth, self.dropout)

    def init_weights(self, model):
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()
        for block in model.blocks:  # A second visit, through a view and through `.data`.
            nn.init.trunc_normal_(block.down.weight, std=0.1)
            block.up.weight.data[3].zero_()
        model.scale = torch.linspace(0.5, 1.5, self.width)


@dataclass(frozen=True)
class Hybrid(Empty):
    def mesh_shape(self, world_size):
        return {"replicate": 2, "shard": world_size // 2}


@dataclass(frozen=True)
class Split(Empty):
    averages: bool = True

    def mesh_shape(self, world_size):
        return {"tp": 2, "shard": world_size // 2}

    def parallelize(self, model, mesh):
        plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        for block in model.blocks:
            parallelize_module(block, mesh["tp"], plan)
            fully_shard(block, mesh=mesh["shard"])
        if self.averages:
            fully_shard(model, mesh=mesh["shard"])


@dataclass(frozen=True)
class Whole(Split):
    def build_model(self):
        model = Net(self.width, self.depth, self.dropout)
        model.scale.fill_(1)
        return model


@dataclass(frozen=True)
class ByProcess(Split):
    def build_data(self, split):
        return DataLoader(points := Points(16), 2, sampler=DistributedSampler(points))


TASKS = {"fsdp": Empty(), "hsdp": Hybrid(), "tp": Split(), "tp, built whole": Whole()}
LARGE = Empty(width=4000, depth=24)


def experiment_of(task, steps=6, **options):
    settings = {"accumulate": 2, "clip_norm": 0.5, "ema_decay": 0.9, "parallel": "fsdp"}
    every = {"save": mp.Every(steps=2), "eval": mp.Evaluation(every_steps=3)}
    return mp.Experiment(task, steps, **settings | every | options)


def stages_of(kind):
    return mp.Progressive([mp.Stage(kind(depth=1), 2), mp.Stage(kind(), 4)])


class LiveBytes(TorchDispatchMode):
    """The most memory that the tensors made within it have held at one time."""

    def __init__(self):
        super().__init__()
        self._storages, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:  # It comes back here as its plain shards.
            return NotImplemented
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_cpu:
                storage = tensor.untyped_storage()
                self._storages[storage._cdata] = (
                    StorageWeakRef(storage),
                    storage.nbytes(),
                )
        self._storages = {k: v for k, v in self._storages.items() if not v[0].expired()}
        self.peak = max(self.peak, sum(size for _, size in self._storages.values()))
        return result


def peaks(root):
    restoration._ALL_OR_NOTHING_BYTES = 0  # As for a large model, whose shards aren't read aside.
    plain = mp.Experiment(LARGE, 2, parallel="fsdp")
    starts = {
        "start": (plain, "large"),
        "resume": (plain, "large"),
        "warm start": (replace(plain, seed=1, init_from=root / "large"), "warm"),
    }
    found = {}
    for name, (experiment, run) in starts.items():
        with LiveBytes() as memory:
            mp.Trainer(experiment, root / run).close()
        found[name] = memory.peak
    return found


def collectives_within_a_pass(root):
    """For each step, how many of Milepost's come between a forward and its backward pass."""
    counts, real = [], Ranks.start_reducing

    @dataclass(frozen=True)
    class Watched(Regress):
        def loss(self, model, batch):
            output = super().loss(model, batch)
            before = calls[0]
            output.loss.register_hook(lambda _: counts.append(calls[0] - before))
            return output

    def counting(*arguments):
        calls[0] += threading.current_thread() is threading.main_thread()  # Not a save's.
        return real(*arguments)

    calls = [0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ranks, "start_reducing", counting)
        train(mp.Experiment(Watched(), 3, accumulate=2), root / "watched")
    return counts


def run_cases(root):
    for name, task in TASKS.items():
        results = train(experiment_of(task), root / name)
        assert results[0].metrics["num_samples_in_batch"].value == 8
    noisy = experiment_of(Split(dropout=0.3))
    train(noisy, root / "straight")
    train_until_crash(noisy, root / "killed", 4)
    train(noisy, root / "killed")
    for task, steps in ((Split(), 2), (Hybrid(), 2), (Split(), None)):
        train(experiment_of(task), root / "moving", steps, allow_change=["task"])
    train(experiment_of(stages_of(Split)), root / "stages")
    source = mp.WarmStart(root / "other.safetensors", rename={"^layers": "blocks"})
    train(experiment_of(Split(), init_from=source), root / "warm started", 0)
    for task, message in (
        (Split(averages=False), r"leaves first\.weight; .* outside FSDP2"),
        (ByProcess(), "Ranks 0 and 1 are in one tensor-parallel group, and got different batches"),
    ):
        with pytest.raises(mp.UsageError, match=message):
            train(experiment_of(task), root / f"refused {type(task).__name__}")
        dist.barrier()
    return SimpleNamespace(peaks=peaks(root), collectives=collectives_within_a_pass(root))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("meshes")


@pytest.fixture(scope="module")
def other_weights(root):
    state = Net(6, 3, 0.0).state_dict() | {"head.weight": torch.ones(5, 6)}
    del state["again.weight"]
    renamed = {key.replace("blocks", "layers"): value.half() for key, value in state.items()}
    save_file(renamed, root / "other.safetensors")
    return state


@pytest.fixture(scope="module")
def outcomes(root, other_weights):
    return run_ranks(4, run_cases, root, timeout=600)


def weights(run):
    return saved(run)[-1].load("model", "averaged")


@pytest.mark.parametrize(
    ("run", "task"), [*TASKS.items(), ("moving", Empty()), ("stages", stages_of(Split))]
)
def test_any_mesh_trains_and_scores_as_one_process_does(root, outcomes, tmp_path, run, task):
    train(experiment_of(task), tmp_path)
    torch.testing.assert_close(weights(root / run), weights(tmp_path), rtol=0, atol=1e-5)
    ours, theirs = (saved(place)[-1].scores for place in (root / run, tmp_path))
    assert ours["eval_dev/total_samples"] == 11
    assert ours["eval_dev/loss"] == pytest.approx(theirs["eval_dev/loss"], rel=1e-4)


def test_a_resume_under_tensor_parallelism_is_exact(root, outcomes):
    assert differences(root / "killed", root / "straight") == []


def test_a_warm_start_reads_shards_and_leaves_what_does_not_fit(root, outcomes, other_weights):
    model = weights(root / "warm started")["model"]
    for key in ("first.weight", "blocks.1.up.weight", "blocks.0.down.weight", "head.bias"):
        assert torch.equal(model[key], other_weights[key].half().float())
    assert torch.equal(model["again.weight"], model["first.weight"])
    report = (root / "warm started/train/warm_start.txt").read_text()
    assert "left fresh: head.weight" in report and "layers.2.up.weight (not in the model)" in report


def test_no_rank_holds_the_whole_model_at_a_start_a_resume_or_a_warm_start(root, outcomes):
    whole = sum(parameter.nbytes for parameter in LARGE.build_model().parameters())
    for outcome in outcomes:
        assert all(whole / 5 < peak < 0.8 * whole for peak in outcome.peaks.values()), outcome
    assert differences(root / "large", root / "warm", ["rng", "data", "progress"]) == []


def test_only_a_stages_first_pass_waits_for_the_other_ranks_before_its_backward(outcomes):
    assert outcomes[0].collectives == [1, 0, 0, 0, 0, 0]


def test_a_sidecar_gives_values_to_the_buffers_that_no_checkpoint_holds(root, outcomes):
    line = ["eval", root / "tp", "--split", "test", "--once", "--experiment", f"{__name__}:plain"]
    assert command(*line) == 0
    scores = saved(root / "tp")[-1].scores
    assert scores["eval_test/loss"] == pytest.approx(scores["eval_dev/loss"], rel=1e-5)


plain = experiment_of(Split())


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"dp": 4}, "with some of replicate, shard, tp as its keys"),
        ({"shard": 3}, "has 3 ranks, and the job has 4"),
        ({"shard": 2, "tp": 2}, "needs the task's own parallelize"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(monkeypatch, shape, message):
    monkeypatch.setattr(Hybrid, "mesh_shape", lambda *_: shape)
    with pytest.raises(mp.UsageError, match=message):
        mesh_shape(experiment_of(Hybrid()), 4)
