import shutil
from struct import pack

import torch
from torch import nn

import milepost as mp
from milepost.checkpoint.format.tensor_file import DTYPES
from milepost.checkpoint.state import objects, tags
from tests.checkpoint import independent_reader
from tests.checkpoint.format_1 import FIXTURES, SHARDED, SINGLE, VALUES, tied_training
from tests.checkpoint.support import (
    assert_same,
    copy_of,
    number_in,
    numbered_on_a_base,
    raw,
    resume,
    save,
)

SCORES = {"loss": 0.25, "spread": float("inf"), "eval_dev/accuracy": 0.75}
WEIGHT = torch.tensor([[0.0, 1.0], [2.0, 3.0]])
MODEL = {"0.weight": WEIGHT, "1.weight": WEIGHT, "1.bias": torch.tensor([-0.5, -1.5])}


def test_a_checkpoint_of_format_1_opens():
    checkpoint = mp.Checkpoint(SINGLE)
    checkpoint.verify()
    loaded = checkpoint.load()
    assert (checkpoint.step, checkpoint.scores) == (500, SCORES)
    assert_same(loaded["plain values"], VALUES)
    assert_same(loaded["model"], MODEL)
    assert loaded["model"]["0.weight"] is loaded["model"]["1.weight"]


def test_a_directory_of_format_1_resumes_and_remembers_its_followers(tmp_path):
    directory, state = shutil.copytree(FIXTURES, tmp_path / "ckpts"), tied_training()
    state["optimizer"].param_groups[0]["lr"] = 9
    assert resume(directory, state) == 500
    assert_same(copy_of(state["model"]), MODEL)
    slots = state["optimizer"].state[state["model"][1].bias]
    assert_same(slots, {"momentum_buffer": torch.tensor([2.0, 2.0])})
    assert state["optimizer"].param_groups[0]["lr"] == 0.5
    assert [checkpoint.step for checkpoint in mp.watch(directory, "eval_dev")] == [20]


def test_a_checkpoint_of_format_1_from_two_ranks_opens():
    checkpoint = mp.Checkpoint(SHARDED)
    checkpoint.verify()
    model = {
        "rows": torch.tensor([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]]),
        "columns": torch.tensor([[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]),
        "replicated": torch.tensor([7.0, 8.0, 9.0]),
    }
    assert_same(
        checkpoint.load(), {"model": model, "own": {"rank": 0, "seed": torch.tensor([100])}}
    )


def test_a_checkpoint_that_shared_a_file_opens_alone_and_in_the_independent_reader():
    checkpoint = mp.Checkpoint(FIXTURES.with_name("format_1_shared") / "ckpt-00000003")
    checkpoint.verify()
    assert (number_in(checkpoint), checkpoint.nbytes - checkpoint.new_bytes) == (3, 4096 + 65536)
    table = independent_reader.read(checkpoint.path)[2]["base"]["table"]
    assert table == ("float32", [16384], raw(torch.arange(16384.0)))


def test_saves_that_share_files_go_on_beside_those_of_the_first_release(tmp_path):
    directory = shutil.copytree(FIXTURES, tmp_path / "ckpts")
    with mp.Checkpointer(directory, keep=mp.Keep(last=None)) as saver:
        assert saver.resume(tied_training()) == 500
        for step in (501, 502, 503):
            newest = saver.save(step, numbered_on_a_base(step)).result()
    assert (number_in(newest), newest.new_bytes < newest.nbytes) == (503, True)
    assert mp.Checkpoint(directory / "ckpt-00000500").new_bytes == mp.Checkpoint(SINGLE).nbytes


def test_a_reader_written_from_the_format_page_reads_what_is_saved_today(tmp_path):
    model = nn.Linear(1500, 1500)  # Two chunks.
    checkpoint = save(tmp_path, {"model": model, "odd name": VALUES}, step=3)
    checkpoint.record("eval.dev", {"loss": 2})
    step, scores, parts = independent_reader.read(checkpoint.path)
    assert (step, scores) == (3, {"eval.dev/loss": 2})
    assert (parts["model"]["weight"] == ("float32", [1500, 1500], raw(model.weight))) is True
    assert parts["odd name"] == independent_reader.read(SINGLE)[2]["plain values"]


def test_a_reader_written_from_the_format_page_reads_the_fixtures():
    step, scores, parts = independent_reader.read(SINGLE)
    assert (step, scores) == (500, SCORES)
    assert parts["model"]["1.weight"] == ("float32", [2, 2], pack("<4f", 0, 1, 2, 3))
    assert parts["optimizer"]["state"][1] == {
        "momentum_buffer": ("float32", [2], pack("<2f", 2, 2))
    }
    assert parts["plain values"]["tensors"][3] == ("complex128", [1], pack("<2d", 1, 2))
    assert parts["plain values"]["keys"] == VALUES["keys"]
    assert parts["plain values"]["numbers"][0] == 2**70
    _, _, parts = independent_reader.read(SHARDED, rank=1)
    assert parts["model"]["columns"] == ("float32", [2, 3], pack("<6f", *range(6)))
    assert parts["own"] == {"rank": 1, "seed": ("int64", [1], pack("<q", 101))}


def test_the_format_page_names_every_tag_and_dtype(pytestconfig):
    page = (pytestconfig.rootpath / "docs/reference/format.md").read_text()
    known = [*tags.MAPPINGS, *tags.COLLECTIONS, *tags.DECODERS, *DTYPES, *objects.KINDS]
    assert [tag for tag in known if f"`{tag}`" not in page] == []
