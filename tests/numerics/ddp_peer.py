"""Runs real DDP over Gloo on fixed gradients: ddp_peer.py JOBS.pt RESULTS.pt.

Each job is (gradients[rank][step], PowerSGD's rank or None); its result is rank 0's gradients
after each backward pass.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook


class Linear(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, tensors):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros_like(tensor) for tensor in tensors)

    def forward(self, tensors):
        return sum((w * tensor).sum() for w, tensor in zip(self.weights, tensors, strict=True))


def work(rank, gradients, matrix_rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=len(gradients))
    model = nn.parallel.DistributedDataParallel(Linear(gradients[rank][0]), bucket_cap_mb=10000)
    if matrix_rank:
        state = powerSGD_hook.PowerSGDState(None, matrix_rank, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    results = []
    for tensors in gradients[rank]:
        model.zero_grad()
        model(tensors).backward()
        results.append([weight.grad.clone() for weight in model.parameters()])
    if rank == 0:
        torch.save(results, f"{folder}/results.pt")
    dist.barrier()


def run(gradients, matrix_rank):
    with tempfile.TemporaryDirectory() as folder:
        arguments = (gradients, matrix_rank, folder)
        torch.multiprocessing.start_processes(work, arguments, len(gradients), start_method="fork")
        return torch.load(f"{folder}/results.pt")


if __name__ == "__main__":
    import torch._dynamo  # DDP imports it; once here is cheaper than in every child

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.save([run(*job) for job in torch.load(sys.argv[1])], sys.argv[2])
