"""Real Transformers models on the meta device."""

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from tests.trainer.test_meta_device import built

CONFIGS = [
    GPT2Config(vocab_size=200, n_embd=64, n_layer=8, n_head=2, n_positions=32),
    LlamaConfig(
        vocab_size=200,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    ),
]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.model_type)
def test_their_own_initialiser_gives_what_their_constructor_does(config):
    def make():
        return AutoModelForCausalLM.from_config(config)

    ours, theirs = built(make, lambda model: model.initialize_weights()), make()
    for (name, tensor), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert tensor.std().item() == pytest.approx(other.std().item(), rel=0.2), name
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))
