"""The small decoder-only Transformer that `charlm` and `charlm_grow` train."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    """One layer: causal self-attention and then an MLP, each after a LayerNorm and added back."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, stream: Tensor) -> Tensor:
        """Updates the residual stream, whose shape is (batch, length, width)."""
        packed = self.attention_in(self.attention_norm(stream)).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        stream = stream + self.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)))
        hidden = F.gelu(self.mlp_in(self.mlp_norm(stream)))
        return torch.add(stream, self.dropout(self.mlp_out(hidden)))


class GPT(nn.Module):
    """Predicts each next token from up to `context` earlier ones, out of `symbols` kinds.

    Its positions are learned, and its output layer shares the embedding's weights.
    """

    def __init__(
        self, symbols: int, context: int, width: int, layers: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.context = context
        self.embedding = nn.Embedding(symbols, width)
        self.position = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, symbols, bias=False)
        self.head.weight = self.embedding.weight
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # What adds to the stream starts smaller, so that depth doesn't inflate it.
                shrink = math.sqrt(2 * layers) if name.endswith("_out.weight") else 1
                nn.init.normal_(weight, std=0.02 / shrink)

    def forward(self, tokens: Tensor) -> Tensor:
        """Maps tokens of shape (batch, length) to logits of shape (batch, length, symbols)."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        stream = self.embedding(tokens) + self.position(positions)
        for block in self.blocks:
            stream = block(stream)
        logits: Tensor = self.head(self.norm(stream))
        return logits

    def continue_text(self, tokens: Tensor, length: int, temperature: float) -> Tensor:
        """Samples `length` more tokens for each row, and returns only the new ones."""
        for _ in range(length):
            odds = (self(tokens[:, -self.context :])[:, -1] / temperature).softmax(-1)
            tokens = torch.cat([tokens, torch.multinomial(odds, 1)], dim=1)
        return tokens[:, -length:]
