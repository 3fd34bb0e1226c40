from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import milepost as mp
from tests.support import saved, train
from tests.tasks import Regress

WEIGHTS = {
    key: torch.rand_like(value) for key, value in Regress().build_model().state_dict().items()
}


def first_weights(run, source):
    train(mp.Experiment(Regress(), 1, init_from=source), run)
    return saved(run)[0].load("model")["model"]


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "old", "old/ckpt-00000003"])
def test_weights_come_from_each_kind_of_source(tmp_path, name):
    save_file(WEIGHTS, tmp_path / "w.safetensors")
    torch.save({"state_dict": {f"module.{k}": v for k, v in WEIGHTS.items()}}, tmp_path / "w.pt")
    with mp.Checkpointer(tmp_path / "old") as saver:
        saver.save(3, {"model": WEIGHTS})
    torch.testing.assert_close(
        first_weights(tmp_path / "run", tmp_path / name), WEIGHTS, rtol=0, atol=0
    )


def test_it_renames_ignores_and_reports_what_it_took_and_left(tmp_path):
    source = {"in.weight": WEIGHTS["0.weight"], "in.bias": WEIGHTS["0.bias"]}
    save_file(
        source | {"4.weight": torch.ones(2, 8), "other": torch.ones(1)}, tmp_path / "w.safetensors"
    )
    start = mp.WarmStart(tmp_path / "w.safetensors", rename={r"^in\.": "0."}, ignore=("bias",))
    weights = first_weights(tmp_path / "run", start)
    assert torch.equal(weights["0.weight"], WEIGHTS["0.weight"])
    assert not torch.equal(weights["0.bias"], WEIGHTS["0.bias"])
    assert sorted((tmp_path / "run/train/warm_start.txt").read_text().splitlines()[1:]) == [
        "left fresh: 0.bias",
        "left fresh: 4.bias",
        "left fresh: 4.weight",
        "left in the source: 4.weight ([2, 8] there, [1, 8] here)",
        "left in the source: in.bias (ignored)",
        "left in the source: other (not in the model)",
        "taken: 0.weight (from in.weight)",
    ]


def test_it_applies_only_where_there_is_nothing_to_resume(tmp_path):
    save_file(WEIGHTS, tmp_path / "w.safetensors")
    experiment = mp.Experiment(Regress(), 4, init_from=tmp_path / "w.safetensors")
    train(experiment, tmp_path / "run", 2)
    (tmp_path / "w.safetensors").unlink()
    with mp.Trainer(experiment, tmp_path / "run") as trainer:
        assert not torch.equal(trainer.model[0].weight, WEIGHTS["0.weight"])
    with pytest.raises(mp.UsageError, match="doesn't exist"):
        mp.Trainer(replace(experiment), tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"0.bias": torch.ones(8), "old.bias": torch.ones(8)}, "two sources for 0.bias"),
        ({"unrelated": torch.ones(8)}, "Nothing to load"),
        (torch.nn.Linear(1, 1), "runs no pickles"),
    ],
)
def test_an_unusable_source_is_refused_before_any_checkpoint(tmp_path, content, message):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(mp.MilepostError, match=message):
        first_weights(tmp_path / "run", mp.WarmStart(tmp_path / "w.pt", rename={"old": "0"}))
    assert saved(tmp_path / "run") == []


@pytest.mark.parametrize("option", [{"rename": {"^o\\.": "4."}}, {"ignore": ("0.bais",)}], ids=str)
def test_a_pattern_that_matches_no_name_is_refused(tmp_path, option):
    torch.save(Regress().build_model().state_dict(), tmp_path / "w.pt")
    with pytest.raises(mp.UsageError, match=r"which matches none of 0\.weight"):
        first_weights(tmp_path / "run", mp.WarmStart(tmp_path / "w.pt", **option))
