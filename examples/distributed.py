"""Trains a model that uses mylib on several processes: gloo on CPUs, NCCL on GPUs.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [--fsdp]
"""

import argparse
import os

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mylib


class ShiftFinder(nn.Module):
    """Tells by how many pixels one image is shifted against another."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), mylib.SwishMe(save="output"))
        self.quantize = mylib.FakeQuantize()
        self.correlate = mylib.SpatialCorrelationSampler(patch_size=(1, 5))
        self.rows = mylib.LSTM(5, 16, batch_first=True)
        self.head = nn.Linear(16, 5)

    def forward(self, pairs: Tensor) -> Tensor:
        features = self.quantize(self.features(pairs.flatten(0, 1))).unflatten(0, (-1, 2))
        volume = self.correlate(features[:, 0], features[:, 1])
        return self.head(self.rows(volume[:, 0].mean(-1).mT)[0][:, -1])


def batch(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    images, labels = torch.randn(size, 1, 6, 16), torch.randint(5, (size,))
    moved = [image.roll(int(label) - 2, -1) for image, label in zip(images, labels, strict=True)]
    return torch.stack([images, torch.stack(moved)], 1).to(device), labels.to(device)


def train(device: torch.device, fsdp: bool) -> None:
    rank = distributed.get_rank()
    torch.manual_seed(0)
    model: nn.Module = ShiftFinder().to(device).train()
    if fsdp:
        mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
        fully_shard(model.rows, mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    torch.manual_seed(1 + rank)
    for step in range(61):
        pairs, labels = batch(32, device)
        loss = nn.functional.cross_entropy(model(pairs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step:2}  loss {loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true", help="shard with FSDP2 instead of DDP")
    options = parser.parse_args()
    local_rank = int(os.environ["LOCAL_RANK"])
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", local_rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if on_gpus else "gloo")
    # The model must be freed before the group: a DDP model that outlives gloo's can hang on exit.
    train(device, options.fsdp)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
