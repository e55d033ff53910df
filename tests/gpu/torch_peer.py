"""Times PyTorch's PowerSGD hook and fused AdamW on gpu_check's tensors, beside thinwire's step.

Both sides run alone on one device, so neither pays for a network. PyTorch's time is that of a
backward pass with the hook and a step, less that of the same pass with a hook that does nothing.
"""

import argparse
import re
import subprocess
import sys
import time

try:
    import torch
    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, powerSGD_hook
except ImportError:
    print("PyTorch      skipped: it is not installed")
    sys.exit(0)

RANK = 16
GOAL = 5


class Tensors(torch.nn.Module):
    """Parameters whose gradients are fixed noise."""

    def __init__(self, shapes):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(shape) / 100 for shape in shapes)
        self.noise = [weight.detach().clone() for weight in self.weights]

    def forward(self, _unused):
        return [weight.view_as(weight) for weight in self.weights]


def step_ms(shapes, device, compress, repeats):
    with device:
        tensors = Tensors(shapes)
    # One bucket is the fewest launches, and the only way that the hook works on Gloo.
    model = torch.nn.parallel.DistributedDataParallel(tensors, bucket_cap_mb=10000)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if compress:
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=RANK, start_powerSGD_iter=2, min_compression_rate=1
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        model.register_comm_hook(None, debugging_hooks.noop_hook)

    def burst(count):
        start = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            torch.autograd.backward(model(0), tensors.noise)
            if compress:
                optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000 / count

    burst(4)
    return min(burst(repeats) for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu_check")
    parser.add_argument("--small", action="store_true", help="a miniature, on the CPU")
    args = parser.parse_args()
    if not args.small and not torch.cuda.is_available():
        print("PyTorch      skipped: it sees no GPU")
        return

    def check(part):
        command = [args.gpu_check, *["--small"] * args.small, part]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    shapes = [[int(size) for size in line.split()] for line in check("shapes").splitlines()]
    ours = float(re.search(r"^whole step +(\S+)", check("speed"), re.MULTILINE)[1])

    device = torch.device("cpu" if args.small else "cuda:0")
    backend = "gloo" if args.small else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    repeats = 1 if args.small else 10
    theirs = step_ms(shapes, device, True, repeats) - step_ms(shapes, device, False, repeats)
    dist.destroy_process_group()

    print(f"\nPyTorch {torch.__version__} on {device}, hook and fused AdamW: {theirs:.2f} ms")
    print(f"thinwire's whole step: {ours:.2f} ms, {theirs / ours:.1f}x as fast (goal: {GOAL}x)")
    print("PyTorch's time includes orthogonalising; thinwire does that on the host, untimed here.")
    if args.small:
        print("These figures only show that the script runs.")


if __name__ == "__main__":
    main()
