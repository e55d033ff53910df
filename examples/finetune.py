"""Fine-tunes distilgpt2 on a UTF-8 text file. Needs `pip install transformers`.

python examples/finetune.py book.txt
torchrun --nproc-per-node 2 examples/finetune.py book.txt
"""

import argparse
import json
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinwire

MODEL = "distilbert/distilgpt2"
LENGTH = 64  # tokens in a sequence
BATCH = 2  # sequences for each worker
HELD_OUT = 8  # sequences, spread over the file, that are kept for the test


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--uncompressed", action="store_true")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model")
    args = parser.parse_args()
    try:
        text = args.text.read_text(encoding="utf-8-sig")  # drops a BOM, and turns CRLF into LF
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < (needed := 2 * HELD_OUT * LENGTH):
        parser.error(f"{args.text} is too short: {len(tokens)} tokens, and {needed} are needed")
    sequences = tokens.unfold(0, LENGTH, LENGTH)
    is_test = torch.zeros(len(sequences), dtype=torch.bool)
    is_test[torch.arange(HELD_OUT) * (len(sequences) // HELD_OUT)] = True
    train, test = sequences[~is_test], sequences[is_test]

    # Each worker draws batches of its own.
    rank = int(os.environ.get("RANK", "0"))
    torch.manual_seed(rank)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    optimizer = thinwire.DistributedOptimizer(
        torch.optim.AdamW(model.parameters(), lr=1e-4),
        model,
        compression=None if args.uncompressed else thinwire.PowerSGD(),
        max_grad_norm=1.0,
    )

    @torch.no_grad()
    def test_loss() -> float:
        model.train(False)
        return round(float(model(test, labels=test).loss), 4)

    before = test_loss() if rank == 0 else None
    model.train()
    for step in range(1, args.steps + 1):
        batch = train[torch.randint(len(train), (BATCH,))]
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    optimizer.close()

    if rank == 0:
        print(json.dumps({"test_loss_before": before, "test_loss": test_loss()}))
        if args.save:
            model.save_pretrained(args.save)
            tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
