"""Two gloo ranks under torchrun. Run as a script, this file is one of the ranks."""

import copy
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

from tests.ranks import in_group

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def torchrun(*arguments, environment=None):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    variables = (environment or os.environ | {"PYTHONPATH": str(ROOT)}) | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"
    }
    done = subprocess.run(
        [*launch, *arguments], env=variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_cold_cache_is_compiled_once(install):
    script = install.root / "rank.py"
    script.write_text("import mylib; print(mylib.status().cpu.backend)")
    assert torchrun(script, environment=install.environment).count("native") == 2
    assert len(install.compilers()) == 1


@pytest.mark.parametrize("options", [[], ["--fsdp"]], ids=["DDP", "FSDP2"])
def test_the_example_learns(options):
    output = torchrun(ROOT / "examples" / "distributed.py", *options)
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first / 4


def test_gradients_ranges_masks_and_shards_agree():
    assert torchrun(__file__).count("agreed") == 2


def check_sharded_tensors():
    from torch.distributed.tensor import Shard, distribute_tensor

    import mylib

    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    whole = torch.linspace(-4, 4, 20).view(4, 5).requires_grad_()
    for function in (mylib.SwishMe(), mylib.HardSigmoidMe(save="output"), mylib.round_ste):
        sharded, expected = distribute_tensor(whole, mesh, [Shard(1)]), function(whole)
        result = function(sharded)
        assert result.placements == sharded.placements
        torch.testing.assert_close(result.full_tensor(), expected)
        (grad,) = torch.autograd.grad(result.full_tensor().sum(), sharded)
        torch.testing.assert_close(
            (grad.full_tensor(),), torch.autograd.grad(expected.sum(), whole)
        )
    with pytest.raises(TypeError, match="x must be a dense local tensor, got a DTensor"):
        mylib.fake_quantize(sharded, 0.1, 0, -8, 7)


def one_rank(rank):
    import mylib
    from examples.distributed import ShiftFinder, batch

    torch.manual_seed(0)
    model, (pairs, labels) = ShiftFinder().train(), batch(8, torch.device("cpu"))
    alone = copy.deepcopy(model)
    nn.functional.cross_entropy(alone(pairs), labels).backward()

    own = slice(rank, None, 2)
    wrapped = nn.parallel.DistributedDataParallel(model)
    nn.functional.cross_entropy(wrapped(pairs[own]), labels[own]).backward()
    for shared, single in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(shared.grad, single.grad)
    torch.testing.assert_close(model.quantize.state_dict(), alone.quantize.state_dict())

    # Scores that rest on gradients agree, because those were averaged.
    plans = [None, None]
    mylib.prune(model, pairs[own], 0.5, importance="taylor")
    distributed.all_gather_object(plans, model.rows.state_dict())
    assert model.rows.hidden_size == 8
    torch.testing.assert_close(*plans, rtol=0, atol=0)
    check_sharded_tensors()
    print("agreed")


if __name__ == "__main__":
    in_group(one_rank)
