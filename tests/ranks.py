"""Runs a test's body on two gloo ranks."""

import gc

import torch
from torch import distributed


def in_group(work, *arguments, **options):
    distributed.init_process_group("gloo", *arguments, **options)
    work(distributed.get_rank())
    # A DDP model that outlives its gloo group can deadlock in torch's destructor.
    gc.collect()
    distributed.destroy_process_group()


def _one_rank(rank, work, store):
    in_group(work, f"file://{store}", rank=rank, world_size=2)


def on_two_ranks(work, folder):
    torch.multiprocessing.spawn(_one_rank, (work, folder / "store"), nprocs=2)
