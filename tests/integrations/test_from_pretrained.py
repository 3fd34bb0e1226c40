"""In one's own loop and in an experiment, Transformers and peft load a checkpoint as it lies."""

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import milepost as mp
from tests.integrations.transformers_trainer.scripts import MODELS, Tokens, size_of, wide
from tests.ranks import run_ranks
from tests.support import command

ROWS = Tokens(4).rows


def train(folder, model, **options):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    state = {"model": model, "optimizer": optimizer}
    with mp.Checkpointer(folder, **options) as saver:
        for step in range(saver.resume(state) + 1, 4):
            optimizer.zero_grad()
            model(ROWS, labels=ROWS).loss.backward()
            optimizer.step()
            saver.save(step, state)
    return model


def load(folder):
    if (folder / "adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(wide(), folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def assert_same(model, weights):
    assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_it_loads_here_and_in_the_mirror_and_is_stored_once(name, tmp_path):
    model = train(tmp_path / "near", MODELS[name](), mirror=tmp_path / "far")
    for folder in (tmp_path / "near", tmp_path / "far"):
        assert_same(load(folder / "ckpt-00000003"), model.state_dict())
        assert command("verify", folder) == 0
    assert_same(train(tmp_path / "near", MODELS[name]()), model.state_dict())
    trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    least = sum(p.nbytes for p in model.parameters()) + 2 * trained
    assert size_of(tmp_path / "near/ckpt-00000003") < least + 100_000


def test_each_save_holds_the_adapter_that_is_active_then(tmp_path):
    model = MODELS["LoRA"]()
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules="all-linear"))
    with mp.Checkpointer(tmp_path) as saver:
        for step, name in enumerate(["default", "default", "other", "other"]):
            model.set_adapter(name)
            for parameter in model.parameters():
                parameter.data += parameter.requires_grad
            file = saver.save(step, {"model": model}).result().path / "adapter_model.safetensors"
            expected = peft.get_peft_model_state_dict(
                model, None, name, save_embedding_layers=False
            )
            assert_close(safetensors.torch.load_file(file), expected, rtol=0, atol=0)


def test_a_slim_checkpoint_with_shared_frozen_weights_still_loads(tmp_path):
    model = wide()
    model.model.embed_tokens.requires_grad_(False)
    model.config.api_key = "made-up-key-1"
    train(tmp_path, model, keep=mp.Keep(2, resumable=1))
    slim = mp.checkpoints(tmp_path)[0]
    assert not slim.is_resumable
    assert_same(loaded := load(slim.path), slim.load("model")["model"])
    assert (loaded.config.api_key, loaded.config.architectures) == (None, ["LlamaForCausalLM"])


def test_a_model_whose_config_isnt_json_is_still_saved(tmp_path, caplog):
    model = wide()
    model.config.hook = object()
    train(tmp_path, model)
    assert "isn't JSON" in caplog.text
    assert_same(train(tmp_path, wide()), model.state_dict())


class Language(mp.Task):
    def build_model(self):
        return wide()

    def build_optimizer(self, model):
        return torch.optim.AdamW(model.parameters())

    def build_data(self, split):
        return mp.Loader(Tokens(), 4)

    def loss(self, model, batch):
        return model(**batch).loss


def test_an_experiments_checkpoint_loads(tmp_path):
    with mp.Trainer(mp.Experiment(Language(), 3), tmp_path) as trainer:
        trainer.train()
        assert_same(load(mp.checkpoints(tmp_path / "train")[-1].path), trainer.model.state_dict())


def _on_two_ranks(folder):
    ways = {"ddp": DistributedDataParallel, "fsdp2": fully_shard}
    for way, name in [(way, name) for way in ways for name in ("tied weights", "Llama", "LoRA")]:
        train(folder / way / name, ways[way](model := MODELS[name]()))
        weights = model.state_dict()
        whole = {k: v.full_tensor() if way == "fsdp2" else v for k, v in weights.items()}
        dist.barrier()
        assert_same(load(folder / way / name / "ckpt-00000003"), whole)
        train(folder / way / name, ways[way](again := MODELS[name]()))
        assert_same(again, weights)


def test_it_loads_where_two_ranks_have_written_it(tmp_path):
    run_ranks(2, _on_two_ranks, tmp_path)
    sizes = [size_of(tmp_path / way / "Llama/ckpt-00000003") for way in ("ddp", "fsdp2")]
    assert sizes[1] < 1.05 * sizes[0]
