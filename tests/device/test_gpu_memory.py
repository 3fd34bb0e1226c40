"""The arithmetic of a GPU's memory, and what nvidia-smi says of it. None of this needs a GPU."""

import pytest
import torch
from torch import nn

from milepost.checkpoint.save.device_copies import clones_in
from milepost.device.cuda import Memory, SoleGpu, memory_in, room_beside_training
from milepost.evaluation.shared_gpu import share_of
from tests.checkpoint.support import assert_same

GIB = 1 << 30


def test_clones_of_any_type_and_layout_lie_apart_in_one_block():
    values = torch.randn(5, 7)
    tensors = [
        values.t(),
        values.bfloat16(),
        (values > 0)[:, 1],
        values.cdouble().conj(),
        values[0, 0],
    ]
    tensors.append(nn.Parameter(values))
    clones = clones_in(torch.empty(4096, dtype=torch.uint8), tensors)
    assert_same(clones, [tensor.detach() for tensor in tensors])
    assert not any(clone.requires_grad for clone in clones)


@pytest.mark.parametrize(
    ("free", "allowed", "reserved", "peak", "room"),
    [
        (50, 80, 30, 30, 42),
        (70, 80, 10, 60, 12),
        (10, 80, 30, 30, 2),
        (50, 40, 30, 30, 6),
        (1, 16, 14, 14, 0),
    ],
    ids=["steady", "cache emptied", "another process", "a share of the card", "full"],
)
def test_the_trainings_peak_and_a_margin_are_left_free(free, allowed, reserved, peak, room):
    figures = {"free": free, "allowed": allowed, "reserved": reserved, "peak": peak}
    assert room_beside_training(**{name: n * GIB for name, n in figures.items()}) == room * GIB


@pytest.mark.parametrize(("reserved", "room"), [(72, 30), (73, 0)])
def test_the_last_saves_block_is_reused_until_the_training_grows_into_the_margin(reserved, room):
    figures = {"free": 80 - reserved, "allowed": 80, "reserved": reserved, "peak": reserved}
    figures["cached"] = 30
    assert room_beside_training(**{name: n * GIB for name, n in figures.items()}) == room * GIB


@pytest.mark.parametrize(
    ("free", "total", "sidecars", "share"), [(8, 16, 1, 5), (8, 16, 2, 2), (2, 16, 1, 0)]
)
def test_the_shares_leave_a_margin_and_room_for_each_context(free, total, sidecars, share):
    assert share_of(Memory(free * GIB, total * GIB), sidecars) == share * GIB


FIRST = "0, GPU-aa11, NVIDIA L4, 1024, 4096, Default\n"
SECOND = "1, GPU-bb22, NVIDIA L4, 2048, 4096, Default\n"


@pytest.mark.parametrize(
    ("table", "visible", "free"),
    [
        (FIRST, "", 1),
        (FIRST + SECOND, "1", 2),
        (FIRST + SECOND, "GPU-bb", 2),
        (FIRST + SECOND.replace("L4", "T4"), "1", None),
        (FIRST + SECOND, "", None),
        (FIRST, "MIG-cc33", None),
        (FIRST.replace("Default", "Exclusive_Process"), "", None),
    ],
)
def test_only_a_card_that_is_known_and_takes_several_processes_is_shared(table, visible, free):
    assert memory_in(table, visible) == (free and Memory(free * GIB, 4 * GIB))


@pytest.mark.parametrize(
    ("script", "memory"),
    [
        (f"echo '{FIRST.strip()}'", Memory(GIB, 4 * GIB)),
        (f"echo '{FIRST.strip().replace('1024', '[N/A]')}'", None),
        ("echo No devices were found", None),
        ("exit 9", None),
        (None, None),
    ],
)
def test_without_a_figure_from_nvidia_smi_the_memory_is_unknown(
    tmp_path, monkeypatch, script, memory
):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert SoleGpu().memory() == memory
