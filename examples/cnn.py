"""Trains a small CNN on Fashion-MNIST.

python examples/cnn.py
torchrun --nproc-per-node 2 examples/cnn.py
"""

import argparse
import gzip
import json
import os
from pathlib import Path

import torch
from torch import nn

import thinwire

BATCH = 64  # for each worker


def read_idx(path: Path, header_bytes: int) -> torch.Tensor:
    data = bytearray(gzip.decompress(path.read_bytes()))
    return torch.frombuffer(data, dtype=torch.uint8, offset=header_bytes)


def load(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    images = read_idx(folder / f"{split}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    return images, read_idx(folder / f"{split}-labels-idx1-ubyte.gz", 8).long()


def block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small CNN on Fashion-MNIST.")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--uncompressed", action="store_true")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        images, labels = load(args.data, "train")
        test_images, test_labels = load(args.data, "t10k")
    except (OSError, EOFError) as error:
        parser.error(f"{error}; install dataset-fashion-mnist, or name its files' folder in --data")

    # Each worker draws batches of its own. All start from rank 0's weights.
    rank = int(os.environ.get("RANK", "0"))
    torch.manual_seed(rank)
    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 256), nn.ReLU(), nn.Linear(256, 10)]
    model = nn.Sequential(block(1, 16), block(16, 32), *head)
    optimizer = thinwire.DistributedOptimizer(
        torch.optim.AdamW(model.parameters()),
        model,
        compression=None if args.uncompressed else thinwire.PowerSGD(),
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=args.steps)

    for step in range(1, args.steps + 1):
        batch = torch.randint(len(images), (BATCH,))
        loss = nn.functional.cross_entropy(model(images[batch] / 255), labels[batch])
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        schedule.step()
        if rank == 0 and step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    optimizer.close()

    if rank == 0:
        model.eval()
        with torch.no_grad():
            logits = torch.cat([model(chunk / 255) for chunk in torch.split(test_images, BATCH)])
        test_loss = nn.functional.cross_entropy(logits, test_labels).item()
        accuracy = (logits.argmax(1) == test_labels).float().mean().item()
        print(json.dumps({"test_loss": round(test_loss, 4), "test_accuracy": round(accuracy, 4)}))


if __name__ == "__main__":
    main()
