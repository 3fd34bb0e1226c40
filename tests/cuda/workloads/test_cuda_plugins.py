"""The two plug-ins on a GPU, where they copy from a clone in its spare memory."""

import gc
import os
from unittest import mock

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging

from milepost.checkpoint.save.snapshot import Snapshot
from tests.integrations.lightning_trainer import support as lightning
from tests.integrations.transformers_trainer import scripts

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def overlapped(monkeypatch):
    """For each save, whether it left some of its copying to the background."""
    noted, filling = [], Snapshot.filling

    def noting(snapshot):
        noted.append(bool(snapshot.schedule.later))
        return filling(snapshot)

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()  # An earlier test's peak would leave no room for a clone.
    monkeypatch.setattr(Snapshot, "filling", noting)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # Or Transformers would use all.
    with mock.patch.dict(os.environ):  # `seed_everything` leaves its seed there.
        yield noted


def on_the_gpu(folder, **arguments):
    defaults = {"use_cpu": False, "dataloader_pin_memory": True, "num_train_epochs": 1}
    return scripts.build(folder, data=scripts.Tokens(augment=True), **defaults | arguments)


@pytest.mark.parametrize(
    "arguments", [{}, {"fp16": True, "gradient_accumulation_steps": 2}], ids=["plain", "float16"]
)
def test_transformers_overlaps_and_resumes_exactly(tmp_path, overlapped, arguments):
    straight = scripts.finish(on_the_gpu(tmp_path / "straight", **arguments))
    assert straight.model.device.type == "cuda" and any(overlapped)
    scripts.crash(on_the_gpu(tmp_path / "crashed", **arguments), 2)
    resumed = scripts.finish(on_the_gpu(tmp_path / "crashed", **arguments))
    assert scripts.same_weights(resumed, straight)
    assert scripts.differences(tmp_path / "crashed", tmp_path / "straight") == []


def test_what_the_next_step_writes_does_not_reach_the_hosts_files(tmp_path):
    class ResetsMoments(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            for slots in optimizer.state.values():
                slots["exp_avg"].data.zero_()

    on_the_gpu(tmp_path, model=scripts.wide(), save_steps=2, callbacks=[ResetsMoments()]).train()
    for step in (2, 4, 6):
        state = torch.load(tmp_path / f"checkpoint-{step}/optimizer.pt", "cpu")["state"]
        assert all(slots["exp_avg"].any() for slots in state.values())


@pytest.mark.parametrize(
    "settings",
    [
        {"module": lightning.Measured, "accumulate_grad_batches": 2},
        {"precision": "16-mixed", "callbacks": lambda: [EMAWeightAveraging()]},
    ],
    ids=["metrics", "float16 and averaging"],
)
def test_lightning_overlaps_and_resumes_exactly(tmp_path, overlapped, settings):
    device = {"accelerator": "cuda", "devices": 1, "max_epochs": 2}
    resumed = lightning.assert_resumes_exactly(tmp_path, [5], **device | settings)
    assert resumed.strategy.root_device.type == "cuda" and any(overlapped)
