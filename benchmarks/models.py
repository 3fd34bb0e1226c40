"""Transformers' own models, with random weights. It is slow to import, so that waits for a call."""

from typing import Any

from benchmarks.settings import Size


def gpt2(size: Size) -> Any:
    """Returns a GPT-2 language model of this size."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=size.layers,
        n_embd=size.width,
        n_head=size.width // 64,
        vocab_size=size.vocabulary,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    return GPT2LMHeadModel(config)


def resnet(size: Size) -> Any:
    """Returns a ResNet classifier with this size's depths."""
    from transformers import ResNetConfig, ResNetForImageClassification

    depths = list(size.resnet_depths)
    widths = [256 << stage for stage in range(len(depths))]
    config = ResNetConfig(depths=depths, hidden_sizes=widths, num_labels=1000)
    return ResNetForImageClassification(config)
