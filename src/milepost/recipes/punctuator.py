"""Restores capitals and punctuation: `milepost run punctuator RUN [--task.text FILE]`.

The model sees bare lower-case words, and tags each with a case and with the mark that follows it.
The recipe shows padded batches, averaged weights, and metrics over a whole set in a decoder.
"""

import json
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import milepost as mp
from milepost.recipes.corpus import load_text, split_range

Batch = dict[str, Any]

CASES = (str.lower, str.capitalize, str.upper)
MARKS = ("", ",", ".", "?", "!", ":", ";")

_WORD_AND_GAP = re.compile(r"(\w+(?:['\u2019.-]\w+)*)(\W*)")
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")


class Word(NamedTuple):
    """A lower-case word, with its indices into `CASES` and `MARKS`."""

    bare: str
    case: int = 0
    mark: int = 0


def read_sentences(text: str, longest: int) -> list[list[Word]]:
    """Splits a text into sentences of words.

    One of more than `longest` words comes in pieces. Signs that aren't in `MARKS` are dropped.
    """
    sentences: list[list[Word]] = [[]]
    for written, gap in _WORD_AND_GAP.findall(text):
        case = 2 if written.isupper() and len(written) > 1 else int(written[0].isupper())
        mark = next((sign for sign in gap if sign in MARKS), "")
        sentences[-1].append(Word(written.lower(), case, MARKS.index(mark)))
        if mark in (".", "?", "!") or _PARAGRAPH_BREAK.search(gap) or len(sentences[-1]) == longest:
            sentences.append([])
    return [sentence for sentence in sentences if sentence]


def spell(words: Sequence[Word]) -> str:
    """Writes words out as text, each in its case and followed by its mark."""
    return " ".join(CASES[word.case](word.bare) + MARKS[word.mark] for word in words)


class Agreement:
    """Compares restored words with the reference, over a whole set.

    F1 counts capitals and marks: a hit is the right one on the right word. Accuracy is the share
    of words with both case and mark right.
    """

    def __init__(self) -> None:
        self._hits = self._claimed = self._wanted = self._right = self._words = 0

    def update(self, predictions: list[list[Word]], references: list[list[Word]]) -> None:
        """Counts a batch of predicted passages against their references."""
        for prediction, reference in zip(predictions, references, strict=True):
            for found, wanted in zip(prediction, reference, strict=True):
                self._words += 1
                self._right += found == wanted
                for guess, truth in ((found.case, wanted.case), (found.mark, wanted.mark)):
                    self._hits += guess == truth != 0
                    self._claimed += guess != 0
                    self._wanted += truth != 0

    def compute(self) -> dict[str, float]:
        """Returns F1, precision, recall and accuracy over all batches so far."""
        return {
            "f1": 2 * self._hits / max(1, self._claimed + self._wanted),
            "precision": self._hits / max(1, self._claimed),
            "recall": self._hits / max(1, self._wanted),
            "accuracy": self._right / max(1, self._words),
        }


def word_id(bare: str) -> int:
    """Returns a word's id, which is a hash, so that an exported program needs no vocabulary.

    The id 0 stands for padding.
    """
    return zlib.crc32(bare.encode())


class Tagger(nn.Module):
    """Tags words by gated convolutions, each of which looks further both ways, at any length."""

    def __init__(self, buckets: int, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(buckets, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        reaches = [2 ** (layer % 4) for layer in range(layers)]
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, 2 * width, 3, padding=reach, dilation=reach) for reach in reaches
        )
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)
        self.case = nn.Linear(width, len(CASES))
        self.mark = nn.Linear(width, len(MARKS))
        # Words that training never saw then all look alike, and much like a dropped word.
        nn.init.normal_(self.embedding.weight, std=0.01)
        self.is_word = nn.Parameter(0.1 * torch.randn(width))

    def forward(self, words: Tensor) -> dict[str, Tensor]:
        """Returns the logits of each word's case, and of the mark after it."""
        present = (words != 0).unsqueeze(-1)
        stream = self.embedding(words % self.embedding.num_embeddings)
        if self.training:
            stream = stream * (torch.rand_like(stream[..., :1]) >= self.dropout.p)
        stream = stream + self.is_word
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            # Padding must look just like the text's end, or a batch would change the answer.
            mixed = convolution((norm(stream) * present).transpose(1, 2)).transpose(1, 2)
            stream = stream + self.dropout(F.glu(mixed))
        stream = self.norm(stream)
        return {"case": self.case(stream), "mark": self.mark(stream)}


def passages(sentences: list[list[Word]], limit: int, overlap: bool) -> list[list[Word]]:
    """Joins whole sentences into passages of up to `limit` words.

    With `overlap`, a passage begins at every sentence. Without it, each sentence is in one passage.
    """
    found: list[list[Word]] = []
    start = 0
    while start < len(sentences):
        passage, end = list(sentences[start]), start + 1
        while end < len(sentences) and len(passage) + len(sentences[end]) <= limit:
            passage += sentences[end]
            end += 1
        found.append(passage)
        start = start + 1 if overlap else end
    return found


def collate(examples: list[list[Word]]) -> Batch:
    """Pads passages into tensors of word ids, cases and marks, and adds their bare text."""
    rows = [torch.tensor([(word_id(w.bare), w.case, w.mark) for w in row]) for row in examples]
    words, cases, marks = pad_sequence(rows, batch_first=True).unbind(-1)
    source = [" ".join(word.bare for word in row) for row in examples]
    return {"words": words, "case": cases, "mark": marks, "source": source}


def tagged(source: list[str], cases: Tensor, marks: Tensor) -> list[list[Word]]:
    """Turns bare texts and their padded rows of cases and marks back into words."""
    rows = zip(source, cases.tolist(), marks.tolist(), strict=True)
    return [list(map(Word, text.split(" "), *tags)) for text, *tags in rows]


@dataclass(frozen=True)
class Punctuator(mp.Task):
    """Trains a `Tagger` to restore a text's capitals and punctuation.

    Args:
        text: The text file. The default is Python's own reference text.
        encoding: The file's encoding, if it is neither UTF-8 nor marked.
        buckets: The number of embeddings that words are hashed into.
        width: The size of each word's vector.
        layers: The number of convolutions.
        dropout: The rate at which whole words, and each layer's outputs, are dropped.
        passage_words: The most words in one example.
        batch_size: The passages in a batch, summed over all ranks.
        lr: AdamW's highest learning rate.
        weight_decay: AdamW's decay.

    Raises:
        ValueError: A number is out of its range.
        UsageError: The text can't be read, is too short, or has no capitals or punctuation.
    """

    text: Path | None = None
    encoding: str | None = None
    buckets: int = 16384
    width: int = 48
    layers: int = 4
    dropout: float = 0.5
    passage_words: int = 48
    batch_size: int = 16
    lr: float = 2e-3
    weight_decay: float = 0.3

    def __post_init__(self) -> None:
        for name in ("buckets", "width", "layers", "passage_words", "batch_size", "lr"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)}.")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"weight_decay can't be {self.weight_decay}.")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout}.")
        # A bad file is refused before anything is written.
        name = str(self.text or "The built-in text")
        if len(self.sentences) < 10:
            raise mp.UsageError(
                f"{name} is too short: it needs 10 sentences, and has {len(self.sentences)}."
            )
        if not any(word.case or word.mark for sentence in self.sentences for word in sentence):
            raise mp.UsageError(f"{name} has no capitals or punctuation to learn from.")

    @cached_property
    def sentences(self) -> list[list[Word]]:
        """The text's sentences, of which the last tenth is held out."""
        return read_sentences(load_text(self.text, self.encoding, least=1), self.passage_words)

    def build_model(self) -> Tagger:
        return Tagger(self.buckets, self.width, self.layers, self.dropout)

    def build_optimizer(self, model: Tagger) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            model.parameters(), self.lr, weight_decay=self.weight_decay, fused=True
        )

    def build_schedule(self, optimizer: torch.optim.Optimizer, steps: int) -> Any:
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 30, 1 - step / steps)
        )

    def build_data(self, split: str) -> mp.Loader:
        """Training takes overlapping passages. Scoring takes each held-out sentence once."""
        part, trains = split_range(len(self.sentences), split), split == "train"
        examples = passages(self.sentences[part.start : part.stop], self.passage_words, trains)
        return mp.Loader(
            examples, self.batch_size, shuffle=trains, collate=collate, seed_samples=False
        )

    def loss(self, model: Any, batch: Batch) -> mp.Output:
        """`log_pplx` is the negative log-likelihood of a word's case and mark, in nats."""
        logits, present = model(batch["words"]), batch["words"] != 0
        case, mark = (F.cross_entropy(logits[k].mT, batch[k], reduction="none") for k in logits)
        count = present.sum()
        mean = ((case + mark) * present).sum() / count
        return mp.Output((mean, count), {"log_pplx": (mean, count)})

    def build_metrics(self) -> dict[str, Agreement]:
        return {"restored": Agreement(), "baseline": Agreement(), "ends_only": Agreement()}

    def decode(self, model: Tagger, batch: Batch) -> mp.Output:
        """Tags a batch, and scores that beside two guesses that need no model.

        "baseline" leaves the source as it is, and "ends_only" takes it for one sentence.
        """
        logits, source = model(batch["words"]), batch["source"]
        references = tagged(source, batch["case"], batch["mark"])
        predictions = tagged(source, logits["case"].argmax(-1), logits["mark"].argmax(-1))
        bare = [[Word(word.bare) for word in row] for row in references]
        guesses = {"restored": predictions, "baseline": bare, "ends_only": [*map(_sentence, bare)]}
        return mp.Output(
            metrics={name: (guess, references) for name, guess in guesses.items()},
            per_example={
                "source": source,
                "prediction": [spell(row) for row in predictions],
                "reference": [spell(row) for row in references],
            },
        )

    def signatures(self, model: Tagger) -> dict[str, mp.Signature]:
        example = collate(passages(self.sentences, self.passage_words, False)[:1])["words"]
        example = F.pad(example, (0, self.passage_words - example.shape[1]))
        shapes = ({0: Dim("batch", min=1), 1: Dim("words", min=1)},)
        labels = json.dumps({"case": [case.__name__ for case in CASES], "mark": MARKS})
        return {"default": mp.Signature(model, (example,), shapes, {"labels.json": labels})}


def _sentence(words: list[Word]) -> list[Word]:
    last, stop = len(words) - 1, MARKS.index(".")
    return [Word(word.bare, int(at == 0), stop * (at == last)) for at, word in enumerate(words)]


experiment = mp.Experiment(
    Punctuator(),
    steps=1000,
    clip_norm=1.0,
    ema_decay=0.99,
    save=mp.Every(steps=100),
    keep=mp.Keep(last=3, best=1, metric="eval_dev/log_pplx"),
)
