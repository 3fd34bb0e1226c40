"""GPT-2 small with AdamW: the state that every contender saves, and the step that changes it."""

from typing import Any

import torch
import xxhash
from torch import nn
from torch.nn import functional as F

from benchmarks.settings import Size

_POSITIONS = 1024


class GPT(nn.Module):
    """A decoder of GPT-2's shape from torch's own layers, whose output layer is its embedding."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.width
        self.tokens = nn.Embedding(size.vocabulary, width)
        self.positions = nn.Embedding(_POSITIONS, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(size.layers)
        )
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.tokens(tokens) + self.positions.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return F.linear(self.norm(hidden), self.tokens.weight)


class Workload:
    """A GPT and its optimizer, after one step, so that the optimizer has its state."""

    def __init__(
        self,
        size: Size,
        device: str,
        *,
        batch: tuple[int, int] | None = None,
        bfloat16: bool = False,
    ) -> None:
        torch.manual_seed(0)
        self.device = torch.device(device)
        with self.device:
            self.model = GPT(size)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        # A GPU needs far more work in a step before that outlasts a copy.
        rows, length = batch or ((1, size.tokens) if device == "cpu" else size.gpu_batch)
        self._batch, self._bfloat16 = (rows, length + 1), bfloat16
        self._vocabulary = size.vocabulary
        self.forward_and_backward()
        self.optimizer.step()

    @property
    def parts(self) -> dict[str, Any]:
        """The state, as a `Checkpointer` takes it."""
        return {"model": self.model, "optimizer": self.optimizer}

    @property
    def nbytes(self) -> int:
        """The size of all the state's tensors."""
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def state_dicts(self) -> dict[str, Any]:
        """Returns each part's state dict, as the peers take it."""
        return {name: part.state_dict() for name, part in self.parts.items()}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns the live tensors in one flat dict."""
        return tensors_in(self.state_dicts())

    def forward_and_backward(self) -> torch.Tensor:
        """Computes the gradients for a random batch, and returns its loss."""
        tokens = torch.randint(self._vocabulary, self._batch, device=self.device)
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bfloat16):
            logits = self.model(tokens[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        return loss.detach()

    def change(self) -> None:
        """Steps again with the last gradients. That moves every tensor, so a save shares none."""
        self.optimizer.step()
        self.synchronize()

    def synchronize(self) -> None:
        """Waits for the training's own stream, and so for whatever a save has put in its way."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def fingerprint(self) -> str:
        """Returns a hash of every tensor's bytes, to prove that a restore was exact."""
        digest = xxhash.xxh3_64()
        for tensor in self.tensors().values():
            digest.update(tensor.cpu().reshape(-1).numpy().data)
        return digest.hexdigest()


def tensors_in(state_dicts: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Returns the tensors of the model's and the optimizer's state dicts, by dotted names."""
    tensors = {f"model.{name}": tensor for name, tensor in state_dicts["model"].items()}
    for number, slots in state_dicts["optimizer"]["state"].items():
        tensors |= {f"optimizer.{number}.{name}": tensor for name, tensor in slots.items()}
    return tensors
