"""Tiny workloads on the libraries that people train with. Each imports its own when it is built."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import milepost as mp

VOCABULARY = 64


def save_tiny_models(folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    configs = {
        "llama": transformers.LlamaConfig(**sizes, attention_dropout=0.1, attention_bias=True),
        "mixtral": transformers.MixtralConfig(
            **sizes, num_local_experts=4, router_jitter_noise=0.1, output_router_logits=True
        ),
    }
    for name, config in configs.items():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    t5 = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    transformers.T5ForConditionalGeneration(t5).save_pretrained(folder / "t5")
    return folder


def generator(split):
    return torch.Generator().manual_seed(len(split))


@dataclass(frozen=True)
class Workload(mp.Task):
    """A small regression, of which each workload changes something."""

    pretrained: Path | None = None

    options = {}  # noqa: RUF012

    def build_model(self):
        layers = nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1)
        return nn.Sequential(*layers)

    def build_optimizer(self, model):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)

    def examples(self, split):
        inputs = torch.randn(16, 8, generator=generator(split))
        return list(zip(inputs, inputs[:, :1] * inputs[:, 1:2] + 1, strict=True))

    def build_data(self, split):
        return mp.Loader(self.examples(split), 4, shuffle=split == "train")

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    def load_export(self, model, weights):
        """As someone without Milepost would."""
        model.load_state_dict(weights)


class LanguageModel(Workload):
    name, kind = "llama", "AutoModelForCausalLM"

    def base(self, **options):
        import transformers

        return getattr(transformers, self.kind).from_pretrained(
            self.pretrained / self.name, **options
        )

    def build_model(self):
        return self.base()

    def examples(self, split):
        return torch.randint(VOCABULARY // 4, (16, 8), generator=generator(split))

    def loss(self, model, batch):
        return model(input_ids=batch, labels=batch, use_cache=False).loss


class Lora(LanguageModel):
    def build_model(self):
        import peft

        base = self.base()
        base.gradient_checkpointing_enable()
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", lora_dropout=0.1, target_modules="all-linear"
        )
        return peft.get_peft_model(base, config)


class QLora(Lora):
    quantization = {  # noqa: RUF012
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": torch.bfloat16,
    }

    def base(self):
        import transformers

        config = transformers.BitsAndBytesConfig(**self.quantization)
        device = "cuda" if torch.cuda.is_available() else "cpu"  # 8-bit scales can't be moved.
        return super().base(quantization_config=config, device_map=device)

    def load_export(self, model, weights):
        assert not model.load_state_dict(weights, strict=False).missing_keys


class EightBitLora(QLora):
    quantization = {"load_in_8bit": True}  # noqa: RUF012


class TiedT5(LanguageModel):
    name, kind = "t5", "T5ForConditionalGeneration"

    def build_optimizer(self, model):
        import transformers

        return transformers.Adafactor(model.parameters(), lr=0.01, relative_step=False)

    def build_schedule(self, optimizer, steps):
        import transformers

        return transformers.get_linear_schedule_with_warmup(optimizer, 1, steps + 1)


class MixtureOfExperts(LanguageModel):
    name = "mixtral"
    options = {"accumulate": 2, "clip_norm": 1.0}  # noqa: RUF012


class Loralib(Workload):
    options = {"ema_decay": 0.9}  # noqa: RUF012

    def build_model(self):
        import loralib

        return nn.Sequential(loralib.Linear(8, 16, r=2), nn.ReLU(), loralib.Linear(16, 1, r=1))


class Convolutional(Workload):
    options = {"ema_decay": 0.9}  # noqa: RUF012

    def build_model(self):
        layers = nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4, 1)
        return nn.Sequential(nn.Unflatten(1, (2, 2, 2)), *layers)


class QuantizationAware(Workload):
    def build_model(self):
        from torch.ao import quantization

        stubs = quantization.QuantStub(), quantization.DeQuantStub()
        model = nn.Sequential(stubs[0], super().build_model(), stubs[1])
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)


class SpectralNorm(Workload):
    """Its old form keeps a version in the state dict's metadata, and its new one a hook."""

    def build_model(self):
        model = super().build_model()
        nn.utils.spectral_norm(model[0])
        nn.utils.parametrizations.weight_norm(model[3])
        return model


class SparseEmbeddings(Workload):
    options = {"clip_norm": 0.5, "accumulate": 2, "divergence": mp.Divergence(rollbacks=1)}  # noqa: RUF012

    def build_model(self):
        return nn.Sequential(nn.EmbeddingBag(20, 4, sparse=True), nn.Linear(4, 1))

    def build_optimizer(self, model):
        return [
            torch.optim.SparseAdam(model[0].parameters(), 0.05),
            torch.optim.Adam(model[1].parameters(), 0.05),
        ]

    def examples(self, split):
        rows = torch.randint(20, (16, 3), generator=generator(split))
        return list(zip(rows, rows.float().mean(1, keepdim=True), strict=True))


class SparseMomentum(SparseEmbeddings):
    """The optimizer's state is sparse too."""

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


class ScheduleFree(Workload):
    def build_optimizer(self, model):
        import schedulefree

        return schedulefree.AdamWScheduleFree(model.parameters(), lr=0.02)


class Wide(Workload):
    """Low-bit optimizers quantize only the state of parameters with 4,096 elements or more."""

    def build_model(self):
        model = nn.Sequential(nn.Linear(8, 512, bias=False), nn.ReLU(), nn.Linear(512, 1))
        model[2].requires_grad_(False)
        return model


class LowBitAdamW(Wide):
    def build_optimizer(self, model):
        from torchao.optim import AdamW8bit

        return AdamW8bit(model[0].parameters(), lr=0.01)


class BitsAndBytesAdamW(Wide):
    def build_optimizer(self, model):
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(model[0].parameters(), lr=0.01)


class LowBitWeights(Workload):
    def build_model(self):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        model = super().build_model()
        quantize_(model[0].requires_grad_(False), Int8WeightOnlyConfig())
        return model

    def load_export(self, model, weights):
        for name in model[0].weight.__tensor_flatten__()[0]:
            getattr(model[0].weight, name).copy_(weights.pop(f"0.weight.{name}"))
        assert model.load_state_dict(weights, strict=False).missing_keys == ["0.weight"]


class Muon(Workload):
    def build_optimizer(self, model):
        matrices, rest = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
        return {"muon": torch.optim.Muon(matrices, 0.02), "rest": torch.optim.AdamW(rest, 0.01)}


class ShuffledStream(Workload):
    def build_data(self, split):
        import datasets

        inputs, targets = zip(*self.examples(split), strict=True)
        rows = datasets.Dataset.from_dict({"x": torch.stack(inputs), "y": torch.stack(targets)})
        stream = rows.to_iterable_dataset(num_shards=2).with_format("torch")
        if split == "train":
            stream = stream.shuffle(seed=0, buffer_size=6)
        return DataLoader(stream.map(lambda row: row), 2 if split == "train" else 4)

    def loss(self, model, batch):
        return super().loss(model, (batch["x"], batch["y"]))


class TorchData(Workload):
    def build_data(self, split):
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(self.examples(split), 4, shuffle=split == "train")


@dataclass(frozen=True)
class Thawing(Workload):
    """Fine-tunes the head first, under a schedule that knows nothing of the later group."""

    live: dict = field(default_factory=dict, init=False, compare=False)

    options = {"ema_decay": 0.9, "clip_norm": 0.5}  # noqa: RUF012

    def build_optimizer(self, model):
        model[0].requires_grad_(False)
        self.live.update(model=model, optimizer=super().build_optimizer(model))
        return self.live["optimizer"]

    build_schedule = TiedT5.build_schedule

    def on_step(self, result):
        if result.step == 2:
            body = self.live["model"][0].requires_grad_(True)
            self.live["optimizer"].add_param_group({"params": body.parameters(), "lr": 0.005})


@dataclass(frozen=True)
class StochasticAveraging(Workload):
    """Keeps torch's averaged copy of the model beside it."""

    live: dict = field(default_factory=dict, init=False, compare=False)

    def build_model(self):
        model = super().build_model()
        self.live.update(model=model, average=torch.optim.swa_utils.AveragedModel(model))
        return model

    def build_schedule(self, optimizer, steps):
        return torch.optim.swa_utils.SWALR(optimizer, 0.005, anneal_epochs=3)

    def on_step(self, result):
        self.live["average"].update_parameters(self.live["model"])

    def extra_state(self):
        return {"average": self.live["average"]}


class Pruned(Workload):
    """Its mask is a buffer, and its weight a plain tensor that a hook makes for each pass."""

    def build_model(self):
        model = super().build_model()
        prune.random_unstructured(model[0], "weight", 0.5)
        return model


ZOO = [
    *(Lora, QLora, EightBitLora, Loralib, TiedT5, MixtureOfExperts, Convolutional),
    *(QuantizationAware, SpectralNorm, SparseEmbeddings, SparseMomentum, ScheduleFree),
    *(LowBitAdamW, BitsAndBytesAdamW, LowBitWeights, Muon, ShuffledStream, TorchData, Thawing),
    *(StochasticAveraging, Pruned),
]
