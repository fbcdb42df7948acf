"""torchvision's whole RAFT-small with mylib's block, wherever it runs, beside the stock model."""

import io
import warnings
from functools import partial

import onnx
import onnxruntime
import timing
import torch
from torch import Tensor, nn
from torchvision.models.optical_flow import raft_small

import mylib


class FinalFlow(nn.Module):
    def __init__(self, raft: nn.Module) -> None:
        super().__init__()
        self.raft = raft

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.raft(first, second)[-1]


def in_onnx_runtime(
    model: nn.Module, images: tuple[Tensor, ...], dynamo: bool
) -> tuple[int, timing.Work]:
    """The number of nodes, and a run."""
    names = ["first", "second"]
    if dynamo:
        program = torch.onnx.export(model, images, input_names=names, verbose=False)
        content = program.model_proto.SerializeToString()
    else:
        file, free = io.BytesIO(), {name: {2: "height", 3: "width"} for name in names}
        torch.onnx.export(model, images, file, input_names=names, dynamic_axes=free, dynamo=False)
        content = file.getvalue()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(content, settings)
    feed = {name: image.numpy() for name, image in zip(names, images, strict=True)}
    nodes = len(onnx.load_from_string(content).graph.node)
    return nodes, lambda: torch.from_numpy(session.run(None, feed)[0])


@torch.no_grad()
def main() -> None:
    parser = timing.command_line(__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(368, 496))
    parser.set_defaults(rounds=5)
    options = parser.parse_args()
    timing.start(options)
    warnings.simplefilter("ignore")
    stock = FinalFlow(raft_small()).eval()
    ours = FinalFlow(raft_small(corr_block=mylib.CorrBlock(radius=3))).eval()
    ours.load_state_dict(stock.state_dict())
    images = tuple(torch.rand(1, 3, *options.size) for _ in range(2))
    eager = [("-", partial(model, *images)) for model in (ours, stock)]
    routes = {
        "Eager": eager,
        "Eager, on the fallback": [("-", timing.on_fallback(eager[0][1])), eager[1]],
        "ONNX Runtime, `dynamo=False`": [in_onnx_runtime(m, images, False) for m in (ours, stock)],
        "ONNX Runtime, `dynamo=True`": [in_onnx_runtime(m, images, True) for m in (ours, stock)],
    }
    rows = []
    for name, ((nodes, run), (stock_nodes, stock_run)) in routes.items():
        torch.testing.assert_close(run(), stock_run(), rtol=1e-2, atol=1e-2)
        t = timing.race({"mylib": run, "stock": stock_run}, options)
        ratio = f"{t['mylib'] / t['stock']:.2f}"
        rows.append([name, timing.milliseconds(t["mylib"]), ratio, nodes, stock_nodes])
    timing.print_table(["Where", "mylib, ms", "Time over stock", "Nodes", "Stock's nodes"], rows)


if __name__ == "__main__":
    main()
