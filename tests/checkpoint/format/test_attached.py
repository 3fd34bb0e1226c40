"""Files in other tools' formats, which a checkpoint has attached and whose tensors it shares."""

import io
import shutil

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import milepost as mp
from milepost.checkpoint import CheckpointWriter, make_hosted, safetensors_image, torch_image
from milepost.storage import locate
from tests.checkpoint import independent_reader
from tests.checkpoint.support import flip, forge_manifest, read_manifest
from tests.support import ROOT, command


def state_at(step):
    numbers = torch.arange(24.0) + step
    return {
        "model": {"fused": numbers.reshape(2, 3, 4), "turned": (-numbers).reshape(4, 6).T},
        "rest": {"count": torch.tensor(step)},
    }


def save(folder, *steps, **options):
    """Each step has a folder with one tensor in slices, and a file with a strided one."""
    make_hosted(locate(folder))
    with CheckpointWriter(folder / ".milepost", **options) as writer:
        for step in steps:
            state, attachments = state_at(step), writer.attach(step, is_hosted=True)
            attachments.items = [f"host-{step}", f"{step}.pt"]
            slices = dict(zip("ab", state["model"]["fused"], strict=True))
            attachments.add(f"host-{step}/slices.safetensors", safetensors_image(slices, None))
            attachments.add(f"{step}.pt", torch_image([state["model"]["turned"]]))
            writer.save(step, state)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".milepost")


def bytes_of(image):
    return b"".join(bytes(span.tensor.reshape(-1).view(torch.uint8).numpy()) for span in image)


def test_an_image_has_the_bytes_that_its_library_writes():
    kinds = torch.bfloat16, torch.float32, torch.int64, torch.bool, torch.float8_e4m3fn
    tensors = {f"é {kind}": torch.arange(6).to(kind) for kind in kinds} | {"": torch.ones(0, 2)}
    notes = {"format": "pt"}
    assert bytes_of(safetensors_image(tensors, notes)) == safetensors.torch.save(tensors, notes)
    value = {"tensors": tensors, "view": tensors["é torch.float32"][2:], "plain": (1, "a")}
    torch.save(value, expected := io.BytesIO())
    ours = bytes_of(torch_image(value))
    assert len(ours) == len(expected.getvalue())
    assert_close(torch.load(io.BytesIO(ours))["view"], value["view"])


@pytest.mark.parametrize("is_fixture", [False, True])
def test_milepost_the_files_own_libraries_and_an_independent_reader_agree(is_fixture, tmp_path):
    if is_fixture:
        shutil.copytree(ROOT / "tests/fixtures/format_2", tmp_path, dirs_exist_ok=True)
    else:
        save(tmp_path, 7)
    expected = state_at(7)
    assert_close(mp.Checkpoint(tmp_path / "7.pt").load(), expected)
    assert_close(torch.load(tmp_path / "7.pt"), [expected["model"]["turned"]])
    slices = safetensors.torch.load_file(tmp_path / "host-7/slices.safetensors")
    assert_close(slices["b"], expected["model"]["fused"][1])
    folder = tmp_path / ".milepost/ckpt-00000007"
    for key, (_, _, data) in independent_reader.read(folder)[2]["model"].items():
        assert data == expected["model"][key].numpy().tobytes()
    assert not list(folder.glob("model*"))


def test_retention_takes_the_items_with_their_checkpoint(tmp_path):
    save(tmp_path, 1, 2, 3, keep=mp.Keep(last=2))
    assert names_in(tmp_path) == ["2.pt", "3.pt", "host-2", "host-3"]


def test_damage_in_an_item_is_found_and_set_aside_with_its_checkpoint(tmp_path):
    save(tmp_path, 1, 2)
    flip(tmp_path / "host-2/slices.safetensors")
    assert command("verify", tmp_path) == 1
    state = state_at(0)
    with CheckpointWriter(tmp_path / ".milepost") as writer:
        assert writer.resume(state) == 1
    assert_close(state, state_at(1))
    assert names_in(tmp_path) == ["1.pt", "host-1"]
    assert any(tmp_path.glob(".milepost/damaged-*/*/host-2/slices.safetensors"))


def test_an_item_that_a_user_has_replaced_is_neither_damage_nor_deleted(tmp_path):
    save(tmp_path, 1, 2)
    (tmp_path / "1.pt").write_text("mine" * 3000)
    assert [checkpoint.step for checkpoint in mp.checkpoints(tmp_path)] == [2]
    save(tmp_path, 3, 4, keep=mp.Keep(last=1))
    assert (tmp_path / "1.pt").read_text() == "mine" * 3000


@pytest.mark.parametrize("item", ["../outside", "/outside", ".milepost/writer.json"])
def test_a_manifest_cannot_attach_what_lies_elsewhere(item, tmp_path):
    save(tmp_path, 1)
    folder = tmp_path / ".milepost/ckpt-00000001"
    fields = read_manifest(folder)
    forge_manifest(folder, fields | {"items": [*fields["items"], item]})
    with pytest.raises(mp.DamagedError):
        mp.Checkpoint(folder).load()
