"""GPT-2 small's weights between two ranks, and to and from a bucket.

The bucket is on the SeaweedFS that `make bench` starts. Without that and rclone, it is left out.
"""

import os
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import milepost as mp
from benchmarks import growth, measuring
from benchmarks.measuring import Samples, alternating, milliseconds
from benchmarks.registry import is_installed
from benchmarks.settings import Settings
from benchmarks.workload import GPT

_BUCKET = "ready"


def measure(settings: Settings, samples: Samples) -> None:
    """Times each save until it is durable, and each restore from files that aren't cached."""
    root = settings.folder / "transfers"
    root.mkdir()
    torch.multiprocessing.spawn(_on_a_rank, (settings, root), nprocs=2)
    samples.update(torch.load(root / "samples"))
    if is_installed("rclone"):
        _through_a_bucket(settings, root, samples)
    measuring.remove(root)
    growth.mirror_many(settings, samples)


def _in_turns(
    figures: dict[str, dict[str, Callable[[int], object]]],
    before: Callable[[], object],
    rounds: int,
    samples: Samples,
) -> None:
    """Calls each contender with the round's number. The first round only warms up."""
    for figure, contenders in figures.items():
        for turn, name in enumerate(alternating(list(contenders), rounds + 1)):
            before()
            taken = milliseconds(partial(contenders[name], number := turn // len(contenders)))
            if number:
                samples.add(figure, name, taken)


@torch.no_grad()
def _change(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        parameter.add_(1)


def _on_a_rank(rank: int, settings: Settings, root: Path) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=2)
    model: Any = fully_shard(GPT(settings.size), mesh=init_device_mesh("cpu", (2,)))
    state, samples, last = {"model": model}, Samples(), settings.size.saves

    def before() -> None:
        saver.wait()
        _change(model)
        dist.barrier()
        measuring.drop_from_cache(root)
        dist.barrier()

    def theirs(call: Any, step: int) -> None:
        call(model.state_dict(), checkpoint_id=root / f"dcp-{step}")

    with mp.Checkpointer(root / "ours") as saver:
        figures: dict[str, dict[str, Callable[[int], object]]] = {
            "two ranks: durable, ms": {
                "milepost": lambda step: saver.save(step, state).result(),
                "dcp": partial(theirs, dcp.save),
            },
            "two ranks: cold restore, ms": {
                "milepost": lambda _: saver.resume(state),
                "dcp": lambda _: theirs(dcp.load, last),
            },
        }
        _in_turns(figures, before, last, samples)
    if not rank:
        torch.save(dict(samples), root / "samples")
    dist.destroy_process_group()


def _through_a_bucket(settings: Settings, root: Path, samples: Samples) -> None:
    endpoint = os.environ["MILEPOST_TEST_S3_ENDPOINT"]
    os.environ.update(AWS_ACCESS_KEY_ID="dummy-key", AWS_SECRET_ACCESS_KEY="dummy-secret")
    os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(RCLONE_S3_ENDPOINT=endpoint, RCLONE_S3_ENV_AUTH="true")
    os.environ.update(RCLONE_S3_PROVIDER="SeaweedFS", RCLONE_CONFIG=os.devnull)
    model, file, last = GPT(settings.size), root / "model.pt", settings.size.saves
    state, remote, keep = {"model": model}, f":s3:{_BUCKET}/model.pt", mp.Keep(last=1)

    def copy(source: object, target: object) -> None:
        subprocess.run(["rclone", "copyto", "--quiet", str(source), str(target)], check=True)

    def upload(_: int) -> None:
        torch.save(model.state_dict(), file)
        copy(file, remote)

    def download(_: int) -> None:
        file.unlink()
        copy(remote, file)
        model.load_state_dict(torch.load(file, mmap=True))

    def mirror(step: int) -> None:
        mirrored.save(step, state)
        while step not in (found.step for found in mp.checkpoints(far)):
            time.sleep(0.1)

    far = f"s3://{_BUCKET}/mirror"
    with (
        mp.Checkpointer(f"s3://{_BUCKET}/direct", keep=keep) as direct,
        mp.Checkpointer(root / "near", keep=keep, mirror=far) as mirrored,
    ):
        figures: dict[str, dict[str, Callable[[int], object]]] = {
            "to a bucket, ms": {
                "milepost": lambda step: direct.save(step, state).result(),
                "a mirror": mirror,
                "rclone": upload,
            },
            "from a bucket, ms": {"milepost": lambda _: direct.resume(state), "rclone": download},
        }
        _in_turns(figures, partial(_change, model), last, samples)
