"""Trains a small transformer on a CPU under `fpqcli.watch`, with two faults planted on the way.

    python examples/watch_training.py runs/fpq     # add --healthy to plant nothing
    fpq stats runs/fpq

From step 120, one channel of the input of blocks.1.down grows. From step 180, the gradient at the
output of blocks.2.up has one huge token, under whose scale NVFP4 flushes the others to zero.
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import fpqcli

WIDTH, HEADS, DEPTH, LENGTH, BATCH = 64, 4, 4, 64, 16
HOT_CHANNEL = 37


class Block(nn.Module):
    """Attention and an MLP. `outlier` and `spike` are 1 until a fault is planted."""

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.outlier = self.spike = 1.0

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        hidden = self.up(self.norms[1](x))
        if self.spike > 1:
            hidden.register_hook(self.add_spike)
        hidden = nn.functional.gelu(hidden)
        if self.outlier > 1:
            # A constant channel, as real outliers nearly are. Its effect is taken out again, so
            # the loss gives no sign of it.
            extra = nn.functional.one_hot(torch.tensor(HOT_CHANNEL), 4 * WIDTH) * self.outlier
            return x + self.down(hidden + extra) - self.down.weight @ extra
        return x + self.down(hidden)

    def add_spike(self, gradient: Tensor) -> Tensor:
        """Shrinks the gradient of every token but the first."""
        shrunk = gradient / self.spike
        shrunk[0, 0] = gradient[0, 0]
        return shrunk


class Transformer(nn.Module):
    """A language model over bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.places.weight)))


def train(folder: str, steps: int = 300, healthy: bool = False) -> None:
    """The faults begin at 40% and at 60% of the steps, and 30 steps are watched."""
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    formats, every = ["mxfp8", "nvfp4:train"], max(1, steps // 30)
    with fpqcli.watch(model, folder, formats=formats, every=every, optimizer=optimizer) as watcher:
        for step in range(steps):
            if not healthy and step >= 0.4 * steps:
                model.blocks[1].outlier = 8 * 2 ** (16 * (step / steps - 0.4))
            if not healthy and step >= 0.6 * steps:
                model.blocks[2].spike = 1e8
            batch = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            watcher.record(loss=loss)
            if step % (5 * every) == 0:
                print(f"step {step}: loss {loss.item():.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", default="runs/fpq", help="where the log goes")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--healthy", action="store_true", help="plant no fault")
    options = parser.parse_args()
    train(options.folder, options.steps, options.healthy)
    print(f"Next: fpq stats {options.folder}")
