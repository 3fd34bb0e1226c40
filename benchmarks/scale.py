"""Plans a 70B-parameter checkpoint with AdamW for many ranks, from shapes alone.

It times the store's own code, and leaves out tensor data, storage and messages between ranks.
"""

import pickle
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from benchmarks.measuring import Samples
from benchmarks.settings import Settings
from milepost.checkpoint.format import manifest, names
from milepost.checkpoint.format.tensor_file import Shape, byte_count
from milepost.checkpoint.load.tensor_reader import overlaps
from milepost.checkpoint.save.capture import Capture
from milepost.checkpoint.save.commit import RankReport, describe
from milepost.checkpoint.save.plan import SavePlan, TensorSpec
from milepost.data.rng import RNG
from milepost.runtime import memory
from milepost.storage import locate
from milepost.tensors.dtensors import Sharding, box_of

T = TypeVar("T")

SAVE_ID = "0123456789abcdef"
CHUNK_BYTES = 8 << 20


def parameter_shapes() -> dict[str, Shape]:
    """Returns the shapes of an 80-layer decoder with grouped-query attention, by name."""
    width, hidden, keys, vocabulary = 8192, 28672, 1024, 128256
    layer: dict[str, Shape] = {
        "attention.query": (width, width),
        "attention.key": (keys, width),
        "attention.value": (keys, width),
        "attention.output": (width, width),
        "feed_forward.gate": (hidden, width),
        "feed_forward.up": (hidden, width),
        "feed_forward.down": (width, hidden),
        "attention_norm": (width,),
        "feed_forward_norm": (width,),
    }
    shapes = {f"layers.{n}.{name}": shape for n in range(80) for name, shape in layer.items()}
    shapes |= {"embedding": (vocabulary, width), "norm": (width,), "head": (vocabulary, width)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def by_rows(ranks: int) -> Sharding:
    """Returns FSDP2's sharding over so many ranks."""
    return Sharding((ranks,), tuple(range(ranks)), (0,))


def shared_state(ranks: int) -> tuple[list[TensorSpec], dict[str, Any]]:
    """Returns the specs and trees that a save captures of an FSDP2 model and its optimizer."""
    shapes, sharding = parameter_shapes(), by_rows(ranks)
    specs, weights, slots = [], {}, []

    def tensor(part: str, key: str, shape: Shape) -> dict[str, str]:
        spread = sharding if shape else None
        specs.append(TensorSpec(f"{part}/{key}", part, "float32", shape, "shared", spread))
        return {"tensor": specs[-1].id}

    for number, (name, shape) in enumerate(shapes.items()):
        weights[name] = tensor("model", name, shape)
        kinds = {"step": (), "exp_avg": shape, "exp_avg_sq": shape}
        state = {k: tensor("optimizer", f"model.{name}.{k}", size) for k, size in kinds.items()}
        slots.append([number, {"dict": state}])
    optimizer = {
        "class": "AdamW",
        "names": [f"model.{name}" for name in shapes],
        "shapes": list(shapes.values()),
        "state": {"dict": slots},
        "rest": {"dict": {"param_groups": [{"dict": {"params": list(range(len(shapes)))}}]}},
    }
    return specs, {"model": {"dict": weights}, "optimizer": {"optimizer": optimizer}}


def generators(rank: int) -> tuple[list[TensorSpec], dict[str, Any]]:
    """Returns the specs and trees of one rank's own state, as `RNG` gives it."""
    capture = Capture({"rng": RNG()}, "none", rank, world_size=2)
    return capture.specs, capture.trees


def report_of(rank: int, plan: SavePlan) -> RankReport:
    """Makes up a rank's report, with files as large as those of the plan's own rank."""
    files = {}
    for image in plan.files:
        label = f"{image.label.rpartition('.')[0]}.{rank}"
        sums = [f"{random.getrandbits(64):016x}" for _ in range(-(-image.size // CHUNK_BYTES))]
        name, header = names.tensor_file(label, SAVE_ID), len(image.header)
        files[label] = manifest.File(name, image.size, header, SAVE_ID, CHUNK_BYTES, sums)
    specs, trees = generators(rank)
    entries = {s.id: {"dtype": s.dtype, "shape": s.shape, "file": f"rng.{rank}"} for s in specs}
    return RankReport(files, entries, trees)


def plan_load(data: bytes, specs: list[TensorSpec], rank: int, ranks: int) -> int:
    """Plans one rank's restore from a manifest, and returns how many files it needs."""
    found, sharding = manifest.decode(data, locate(names.MANIFEST)), by_rows(ranks)
    files = []
    for spec in specs:
        stored = found.tensor(spec.id)
        box = box_of(spec.shape, sharding, rank) if spec.shape else None
        pieces = [piece for piece, _ in overlaps(stored, box)] if box else stored.pieces
        files += [piece.file for piece in pieces]
    return len(set(files))


def measure(settings: Settings, samples: Samples) -> None:
    """Times the planning of a save and of a load, and records the sizes of what travels."""
    ranks = settings.size.ranks

    def timed(name: str, action: Callable[[], T]) -> T:
        started = time.perf_counter()
        result = action()
        samples.add("many ranks, ms", name, (time.perf_counter() - started) * 1e3)
        return result

    specs, trees = shared_state(ranks)
    own = generators(0)[0]
    with memory.gc_paused():  # As a save plans.
        plan = timed(
            "plan a save (each rank, once)", lambda: SavePlan(specs + own, "model", 0, ranks)
        )
    reports = [report_of(rank, plan) for rank in range(ranks)]
    reports[0].trees.update(trees)
    fields = {"save_id": SAVE_ID, "step": 1, "time": time.time(), "scores": {}}
    data = timed(
        "build the manifest (rank 0, each save)",
        lambda: manifest.encode(fields | describe(plan, reports)),
    )
    timed("read the manifest", lambda: manifest.decode(data, locate(names.MANIFEST)))
    for readers in (ranks, ranks * 3 // 4):
        files = timed(
            f"read it and plan a load, as one of {readers:,}",
            partial(plan_load, data, specs, readers // 2, readers),
        )
        samples.add("many ranks, files", f"read by one of {readers:,}", files)
    nbytes = sum(byte_count(spec.dtype, spec.shape) for spec in specs)
    sizes = {
        "the state": nbytes,
        "a rank's mean share": nbytes / ranks,
        "rank 0's share": plan.nbytes,
        "the manifest": len(data),
        "a rank's report to rank 0": len(pickle.dumps(reports[-1])),
    }
    for name, size in sizes.items():
        samples.add("many ranks, MB", name, size / 1e6)
