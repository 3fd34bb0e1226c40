"""Tensor parallelism, HSDP, sub-meshes and pipeline stages, on four ranks."""

import contextlib
import json
import logging.handlers
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import milepost as mp
from milepost.checkpoint import compare
from milepost.checkpoint.format.tensor_file import DTYPES
from tests.checkpoint import independent_reader
from tests.checkpoint.disks import quick
from tests.checkpoint.rank_layouts import (
    LAYOUTS,
    AsForTorchsStore,
    Job,
    Model,
    mesh_of,
    of_all_ranks,
    optimizer_for,
    whole,
)
from tests.checkpoint.sharded import counting, spread
from tests.checkpoint.support import assert_same, raw
from tests.ranks import run_ranks


def save(directory, state, step=1):
    with mp.Checkpointer(quick(directory)) as saver:
        return saver.save(step, state).result()


def resume(directory, state):
    with mp.Checkpointer(quick(directory)) as saver:
        return saver.resume(state)


def move_between_layouts(root):
    import torch.distributed.checkpoint as dcp

    expected, names = {}, list(LAYOUTS)
    for layout in names:
        job = Job(layout).train(1).train(2)
        trained, buffers = job.trained(), job.buffers()
        expected[layout] = of_all_ranks(trained), of_all_ranks(buffers)
        dcp.save({"all": AsForTorchsStore(job)}, checkpoint_id=root / f"torch {layout}")
        with mp.Checkpointer(quick(root / layout), overlap="all") as saver:
            saver.warm(job.state)
            saver.save(2, job.state)
            job.train(3).train(4)
        again = Job(layout, seed=1)
        assert resume(root / layout, again.state) == 2
        assert_same(again.buffers(), buffers, layout)
        again.train(3).train(4)
        assert_same((again.trained(), again.buffers()), (job.trained(), job.buffers()), layout)
    for source, target in zip(names, names[1:] + names[:1], strict=True):
        ours, theirs = Job(target, seed=1), Job(target, seed=2)
        resume(root / source, ours.state)
        dcp.load({"all": AsForTorchsStore(theirs)}, checkpoint_id=root / f"torch {source}")
        assert_same(ours.train(3).trained(), theirs.train(3).trained(), f"{source} to {target}")
    for target in names:
        job = Job(target, seed=1)
        with mp.Checkpointer(quick(root / "one process")) as saver:
            saver.resume(job.state)
        held = job.trained()
        plain = Job().train(1).trained()
        assert_same(held, {name: plain[name] for name in held}, target)
        for source in names:
            mp.checkpoints(root / source)[0].restore(job.state, collective=True)
            assert_same(job.trained(), {name: expected[source][0][name] for name in held}, source)
    return expected


def stage_and_replica():
    return divmod(dist.get_rank(), 2)


def refused(message, directory, state):
    with pytest.raises(mp.SaveError, match=message):
        save(directory, state)
    assert not mp.checkpoints(directory)


def one_key_for_two_tensors(root):
    stage, _ = stage_and_replica()
    shards = mesh_of("pipeline over fsdp")["shards"]
    torch.manual_seed(stage)
    plain, sharded = nn.Linear(4, 4), fully_shard(nn.Linear(4, 4), mesh=shards)
    stages = nn.ModuleDict({"0": plain, f"only {stage}": nn.Linear(1, 1)})
    refused(r"model\.0\.weight isn't the same on the ranks 0, 1, 2", root, {"model": stages})
    refused(r"model\.weight isn't the same on the ranks 0, 2,", root, {"model": sharded})
    refused(r"x\.w isn't the same", root, {"x": {"w": sharded.weight}})
    shapes = r"ranks 0 and 2 differ: model\.weight is float32 \[1, 4\] on one and float32 \[2, 4\]"
    refused(shapes, root, {"model": nn.Linear(4, 1 + stage)})
    alone = nn.ParameterDict({"w": sharded.weight} if dist.get_rank() else {})
    refused(r"model\.w lies on a mesh that includes rank 0", root, {"model": alone})
    plain.per_rank = sharded.per_rank = True
    state = {"plain": plain, "sharded": sharded}
    before = [whole(module.weight) for module in state.values()]
    save(root, state)
    for module in state.values():
        nn.init.zeros_(module.weight)
    resume(root, state)
    assert_same([whole(module.weight) for module in state.values()], before)


@contextlib.contextmanager
def warnings_of_ranks():
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("milepost").addHandler(handler)
    messages = []
    yield messages
    logging.getLogger("milepost").removeHandler(handler)
    texts = (record.getMessage() for record in handler.buffer)
    messages += [text for text in texts if text.startswith("Ranks have other")]


def copies_that_part_later(root):
    """Replicas that nothing keeps equal, as with local SGD, alone and within stages."""
    found = {}
    for stages in (1, 2):
        stage = dist.get_rank() * stages // 4
        job, again = (Job() for _ in range(2))
        for each, seed in ((job, 0), (again, 1)):
            each.model = Model(seed, stage, stages)
            each.optimizer = optimizer_for(each.model)
            each.state = {"model": each.model, "optimizer": each.optimizer}
        with warnings_of_ranks() as found[stages], mp.Checkpointer(root / str(stages)) as saver:
            for step in (1, 2, 3):
                inputs = torch.arange(12.0).view(2, 6) ** (1 + dist.get_rank() * (step > 1) / 8)
                job.model(inputs.sin()).square().sum().backward()
                job.optimizer.step()
                saver.save(step, job.state)
        resume(root / str(stages), again.state)
        assert_same((again.trained(), again.buffers()), (job.trained(), job.buffers()))
        found[stages] = found[stages], of_all_ranks(job.trained())
    return found


def copies_of_every_dtype_and_stride(root):
    rank, model = dist.get_rank(), nn.ParameterDict()
    for name in filter(lambda name: hasattr(torch, name), DTYPES):
        dtype = getattr(torch, name)
        for form, turn in {"rows": lambda t: t[1:], "columns": torch.t}.items():
            data = torch.zeros(50, 40 * dtype.itemsize, dtype=torch.uint8).view(dtype)
            model[f"{name} in {form}"] = nn.Parameter(turn(data), requires_grad=False)
    with warnings_of_ranks() as messages, mp.Checkpointer(quick(root)) as saver:
        for step, (key, parameter) in enumerate([("", None), *model.items()]):
            if key.startswith(("float32", "uint16", "complex128")):
                torch.empty(0, dtype=torch.uint8).set_(parameter.untyped_storage()).fill_(rank == 3)
                assert (
                    f"model@3/{key}"
                    in saver.save(step, {"model": model}).result().manifest.tensor_ids
                )
            elif not key:
                assert "@" not in "".join(
                    saver.save(step, {"model": model}).result().manifest.tensor_ids
                )
    return messages


def keys_on_one_side_only(root):
    saved = Job("pipeline").train(1)
    checkpoint = save(root, saved.state)
    job = Job("pipeline", seed=1)
    checkpoint.restore(job.state)  # Each rank holds what it saved, so it needs no other's word.
    assert_same(job.trained(), saved.trained())
    job = Job("pipeline over fsdp")
    with pytest.raises(mp.MismatchError, match="there but not here") as caught:
        checkpoint.restore({"model": nn.ModuleDict({"head": nn.Linear(6, 6)})})
    assert "collective=True" in caught.value.__notes__[0]
    model = Model(0, dist.get_rank(), 4)
    model.head = None
    with pytest.raises(mp.MismatchError, match=r"model\.head\.weight is there but not here"):
        resume(root, {"model": model})
    model = Model(0, dist.get_rank(), 4)
    model.extra = nn.Linear(1, 1) if dist.get_rank() == 2 else None
    with pytest.raises(mp.MismatchError, match=r"model\.extra\.weight is here but not there"):
        resume(root, {"model": model})
    job = Job("pipeline")
    if dist.get_rank() == 1:
        del job.optimizer.param_groups[0]["params"][0]
    with pytest.raises(mp.MismatchError, match=r"trains model\.blocks\.1\.up\.weight there but"):
        resume(root, job.state)
    job = Job("pipeline", make_optimizer=lambda model: torch.optim.AdamW(model.parameters()))
    with pytest.raises(mp.MismatchError, match="optimizer has other settings for"):
        resume(root, job.state)


def with_the_same_groups(model):
    head = list(model.head.parameters()) if model.head else []
    groups = [{"params": head, "lr": 0.003}, {"params": list(model.blocks.parameters())}]
    return torch.optim.AdamW(groups, lr=0.01)


def schedulers_of_stages(root):
    def scheduled(layout, **options):
        job = Job(layout, **options)
        scheduler = torch.optim.lr_scheduler.LambdaLR(job.optimizer, lambda step: 1 / (step + 1))
        return job.state | {"scheduler": scheduler}

    def rates_after_a_step(state):
        with warnings.catch_warnings(action="ignore"):  # Of a scheduler ahead of its optimizer.
            state["scheduler"].step()
        return [group["lr"] for group in state["optimizer"].param_groups]

    for name, options in {"alike": {"make_optimizer": with_the_same_groups}, "not": {}}.items():
        state, again = scheduled("pipeline", **options), scheduled("pipeline", **options)
        rates_after_a_step(state)
        save(root / name, state)
        resume(root / name, again)
        assert rates_after_a_step(again) == rates_after_a_step(state)
    state = scheduled("hsdp", make_optimizer=with_the_same_groups)
    resume(root / "alike", state)
    assert rates_after_a_step(state) == pytest.approx([0.003 / 3, 0.01 / 3])
    with pytest.raises(mp.MismatchError, match="scheduler was saved for other parameter groups"):
        resume(root / "not", scheduled("hsdp"))


def optimizers_that_divide_their_state(root):
    def zero(model):
        group = mesh_of("pipeline over ddp")["replicas"].get_group()
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group, lr=0.01)

    job, again = (Job("pipeline over ddp", seed, zero) for seed in (0, 1))
    save(root / "zero", job.train(1).state)
    resume(root / "zero", again.state)
    assert_same(again.train(2).trained(), job.train(2).trained())
    loaded = mp.checkpoints(root / "zero")[0].load()["optimizer"]
    assert list(loaded["state"]) == list(range(len(list(Model(0).parameters()))))
    job = Job("ddp").train(1)
    del job.optimizer.state[list(job.model.parameters())[dist.get_rank()]]
    refused("on only some of the ranks that train it.*per_rank = True", root, job.state)
    refused("in a module of the state", root, {"optimizer": Job("pipeline").optimizer, **stage_0()})


def stage_0():
    return {"other": nn.ParameterDict({"w": torch.ones(1)} if dist.get_rank() == 0 else {})}


def loose_tensors(root):
    stage, _ = stage_and_replica()
    grid, pair = mesh_of("fsdp over tp"), DeviceMesh("cpu", [3, 1])

    def tensors(scale):
        return {
            "on two ranks": spread(counting(5, 3) * scale, Shard(1), over=pair),
            "on each row": spread(counting(3) * scale, Shard(0), over=grid["tp"]),
            f"stage {stage}": spread((counting(7) + stage) * scale, Shard(0), over=grid["tp"]),
        }

    save(root, {"tensors": tensors(1)})
    resume(root, {"tensors": (restored := tensors(0))})
    assert_same(*([t.to_local() for t in each.values()] for each in (restored, tensors(1))))
    with pytest.raises(mp.MismatchError, match=r"tensors\.more is here but not there"):
        resume(root, {"tensors": restored | {"more": restored["on each row"]}})
    sums = DTensor.from_local(torch.ones(2), grid["tp"], [Partial()])
    scattered = spread(counting(8), _StridedShard(0, split_factor=2), over=grid["tp"])
    for tensor, reason in ((sums, "placement is Partial"), (scattered, "shards are scattered")):
        with pytest.raises(mp.UsageError, match=f"x can't be saved: its.* {reason}"):
            save(root, {"x": tensor})


def state_dicts_of_stages(root):
    saved = Job("pipeline over fsdp").train(1)
    expected = of_all_ranks(saved.trained())
    checkpoint = save(root / "stages", {"all": AsForTorchsStore(saved)})
    again, other, back = (Job(f"pipeline over {kind}", 1) for kind in ("fsdp", "tp", "fsdp"))
    checkpoint.restore({"all": AsForTorchsStore(again)})
    assert_same(again.buffers(), saved.buffers())
    resume(root / "stages", {"all": AsForTorchsStore(unstaged := Job("hsdp", 1))})
    resume(root / "stages", {"all": AsForTorchsStore(other)})
    save(root / "whole", {"all": AsForTorchsStore(unstaged)})
    resume(root / "whole", {"all": AsForTorchsStore(back)})
    for held in (job.trained() for job in (again, unstaged, other, back)):
        assert_same(held, {name: expected[name] for name in held})
    return expected


def a_buffer_on_two_stages(root):
    stage, _ = stage_and_replica()
    model = Model(0, stage, 2)
    model.register_buffer("table", torch.arange(3))
    model.register_buffer("count", torch.tensor(stage))
    with warnings_of_ranks() as messages:
        save(root, {"model": model})
    model.count.fill_(9)
    resume(root, {"model": model})
    assert model.count == stage
    return messages


def frozen_stages_through_a_small_ring(root):
    stage, replica = stage_and_replica()
    torch.manual_seed(stage)
    layers = {f"base{stage}": nn.Linear(256, 256), f"top{stage}": nn.Linear(256, 2)}
    model = nn.ModuleDict(layers | {f"norm{stage}": nn.BatchNorm1d(2)})
    model[f"base{stage}"].requires_grad_(False)
    for layer in model.values():
        fully_shard(layer, mesh=mesh_of("pipeline over fsdp")["shards"])
    options, written = {"keep": mp.Keep(last=None), "overlap": "all", "memory": 1}, []
    for steps in ((1, 2, 3), (4,)):
        with mp.Checkpointer(quick(root), **options) as saver:
            saver.resume({"model": model})
            for step in steps:
                nn.init.constant_(model[f"top{stage}"].weight, step)
                model[f"norm{stage}"].running_mean.fill_(replica * (step > 1) * min(step, 3))
                written.append(saver.save(step, {"model": model}).result().new_bytes)
    return written, of_all_ranks({key: whole(t) for key, t in model.state_dict().items()})


CASES = [
    move_between_layouts,
    one_key_for_two_tensors,
    copies_that_part_later,
    copies_of_every_dtype_and_stride,
    keys_on_one_side_only,
    schedulers_of_stages,
    optimizers_that_divide_their_state,
    loose_tensors,
    state_dicts_of_stages,
    a_buffer_on_two_stages,
    frozen_stages_through_a_small_ring,
]


def run_cases(root):
    return {case.__name__: case(root / case.__name__) for case in CASES}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """One launch for all the cases, each of which makes its own checks on every rank."""
    root = tmp_path_factory.mktemp("layouts")
    save(root / "move_between_layouts/one process", Job().train(1).state)
    results = run_ranks(4, run_cases, root, timeout=600)[0]
    return lambda case: SimpleNamespace(root=root / case.__name__, result=results[case.__name__])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_plain_process_resumes_any_layout_with_the_first_ranks_buffers(outcome, layout):
    saved, job = outcome(move_between_layouts), Job(seed=1)
    assert resume(saved.root / layout, job.state) == 2
    assert_same((job.trained(), job.buffers()), saved.result[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_readers_see_one_whole_model_in_any_layout(outcome, layout):
    saved = outcome(move_between_layouts)
    (checkpoint,), (trained, buffers) = mp.checkpoints(saved.root / layout), saved.result[layout]
    checkpoint.verify()
    weights = {name: entry["value"] for name, entry in trained.items()} | buffers
    assert_same(checkpoint.load()["model"], {key: weights[key] for key in Model(0).state_dict()})
    parts = independent_reader.read(checkpoint.path)[2]
    assert {k: data for k, (*_, data) in parts["model"].items()} == {
        key: raw(tensor) for key, tensor in weights.items()
    }
    moments = sorted(slot["exp_avg"][2] for slot in parts["optimizer"]["state"].values())
    assert moments == sorted(raw(entry["exp_avg"]) for entry in trained.values())
    files = [load_file(file) for file in checkpoint.path.glob("model.*")]
    stored = sum(t.numel() for file in files for key, t in file.items() if key in trained)
    assert stored == sum(entry["value"].numel() for entry in trained.values())


def test_a_sidecar_scores_the_whole_model_of_a_pipeline(outcome):
    saved, inputs = outcome(move_between_layouts), torch.ones(2, 6)
    trained, buffers = saved.result["pipeline over fsdp"]
    expected = Model(2).eval()
    expected.load_state_dict({name: entry["value"] for name, entry in trained.items()} | buffers)
    evaluator = mp.SidecarEvaluator(
        *(Model(1), [inputs], saved.root / "pipeline over fsdp"),
        evaluate=lambda model, batch: {"output": model(batch).sum()},
        max_evaluations=1,
    )
    evaluator.start()
    assert evaluator.results["output"] == pytest.approx(expected(inputs).sum().item())


def test_a_dict_of_shards_with_other_keys_on_each_stage_loads_whole(outcome):
    loaded = mp.checkpoints(outcome(loose_tensors).root)[0].load()["tensors"]
    expected = {"on two ranks": counting(5, 3), "on each row": counting(3)}
    assert_same(loaded, expected | {"stage 0": counting(7), "stage 1": counting(7) + 1})


def test_state_dicts_of_stages_restore_into_one_process(outcome):
    saved, job = outcome(state_dicts_of_stages), Job(seed=1)
    resume(saved.root / "stages", {"all": AsForTorchsStore(job)})
    assert_same(job.trained(), saved.result)


@pytest.mark.parametrize("stages", [1, 2])
def test_replicas_that_part_are_warned_of_once_and_one_process_gets_the_first(outcome, stages):
    saved, job = outcome(copies_that_part_later), Job(seed=1)
    (warning,), expected = saved.result[stages]
    assert "under the same key: model.blocks.0.norm.weight; " in warning
    resume(saved.root / str(stages), job.state)
    assert_same(job.trained(), expected)


def test_each_kind_of_tensor_is_named_when_its_copies_part(outcome):
    messages = outcome(copies_of_every_dtype_and_stride).result
    assert sorted(message.split("model.")[1].split(".")[0] for message in messages) == [
        f"{dtype} in {form}"
        for dtype in ("complex128", "float32", "uint16")
        for form in ("columns", "rows")
    ]


def test_a_buffer_that_differs_between_stages_is_warned_of_and_an_equal_one_is_stored_once(outcome):
    saved = outcome(a_buffer_on_two_stages)
    assert [" key: model.count. Each" in message for message in saved.result] == [True]
    keys = [key for file in saved.root.glob("*/model.*") for key in load_file(file)]
    assert (keys.count("table"), keys.count("count")) == (1, 4)


def test_stages_share_their_frozen_files_also_after_a_restart(outcome):
    saved = outcome(frozen_stages_through_a_small_ring)
    written, expected = saved.result
    assert [size < 100_000 for size in written] == [False, False, True, True]
    assert_same(mp.checkpoints(saved.root)[-1].load()["model"], expected)


def test_comparing_and_the_independent_reader_see_each_ranks_buffers(outcome):
    first, second, *_ = mp.checkpoints(outcome(frozen_stages_through_a_small_ring).root)
    assert [str(d) for d in compare(first, second) if "norm" in d.path] == [
        f"model.norm{stage}.running_mean: 2 of 2 elements differ, by up to 2, on rank {rank}"
        for stage, rank in ((0, 1), (1, 3))
    ]
    means = [independent_reader.read(second.path, rank)[2]["model"] for rank in range(4)]
    assert [any(own["norm1.running_mean"][2]) for own in means] == [False, False, False, True]


def test_stages_have_one_tree_in_a_manifest_of_the_first_version(outcome):
    (file,) = outcome(move_between_layouts).root.glob("pipeline over fsdp/*/manifest.json")
    fields = json.loads(file.read_text())
    trees = (len(fields["parts"][name]) for name in ("model", "optimizer"))
    assert (fields["format_version"], *trees) == (1, 1, 1)
