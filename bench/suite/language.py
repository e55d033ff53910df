"""A small transformer that predicts the source of Python's standard library, word by word."""

import collections
import functools
import re
import statistics
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

WORDS, CONTEXT, WIDTH, LAYERS, BATCH = 2048, 64, 192, 2, 8
WARM_UP_STEPS = 30
HELD_OUT_WINDOWS = 768
_LEFT_OUT = {"site-packages", "dist-packages", "test", "idle_test", "encodings", "pydoc_data"}


def sources() -> tuple[str, str]:
    """The text to train on, and that of every tenth file, which is held out."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = (path.relative_to(library) for path in library.rglob("[a-z]*.py"))
    kept = sorted(path for path in paths if _LEFT_OUT.isdisjoint(path.parts))
    texts = [re.sub(r"\n\s+", "\n", (library / path).read_text("utf-8")) for path in kept]
    return "".join(text for i, text in enumerate(texts) if i % 10), "".join(texts[::10])


@functools.cache
def corpus() -> tuple[Tensor, Tensor]:
    """Windows of tokens to train on, and held-out ones."""
    texts = [re.findall(r"[a-z]+|[0-9]+|\n|\S", text.lower()) for text in sources()]
    common = collections.Counter(texts[0]).most_common(WORDS - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, 1)}
    training, held_out = (
        torch.tensor([numbers.get(word, 0) for word in text]).unfold(0, CONTEXT + 1, 1)
        for text in texts
    )
    return training, spread_sample(held_out, HELD_OUT_WINDOWS)


def spread_sample(windows: Tensor, count: int) -> Tensor:
    return windows[:: len(windows) // count][:count]


class LanguageModel(nn.Module):
    def __init__(self, width: int = WIDTH, layers: int = LAYERS) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(WORDS, width))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, width))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // 64, 4 * width, 0.0, batch_first=True, norm_first=True, bias=False
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width, bias=False)
        for weight in self.layers.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each window's tokens."""
        x = functional.embedding(windows[:, :-1], self.words) + self.positions
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        logits = functional.linear(self.norm(x), self.words)
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def mean_loss(model: nn.Module, windows: Tensor) -> float:
    return statistics.mean(float(model(part)) for part in torch.split(windows, 16))


def adamw(weights: Iterable[Tensor], rate: float, beta2: float = 0.95) -> torch.optim.AdamW:
    return torch.optim.AdamW(weights, rate, betas=(0.9, beta2), weight_decay=0.1, fused=True)


def rate_factor(step: int, progress: float) -> float:
    """Rises for at most a tenth of the run, stays, and falls to zero over the second half."""
    return max(0, min(max((step + 1) / WARM_UP_STEPS, 10 * progress), 1, 2 - 2 * progress))
