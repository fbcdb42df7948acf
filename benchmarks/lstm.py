"""Times mylib's LSTMs and GRUs on whole sequences, beside torch and ONNX Runtime, in ms."""

import argparse
import copy
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing
import torch
from timing import Work, milliseconds
from torch import Tensor, nn
from torch.ao import quantization
from torch.ao.nn import quantizable

import mylib

# A shape is (steps, batch, input, hidden, layers). These serve where one is enough.
SMALL, DEEP, WIDE = (100, 1, 64, 128, 2), (160, 16, 40, 256, 3), (100, 64, 256, 512, 1)
Options = argparse.Namespace


def problem(shape: tuple[int, ...], options: Options) -> tuple[nn.RNNBase, Tensor]:
    model = getattr(nn, options.kind)(*shape[2:], device=options.device).eval()
    return model, torch.randn(shape[:3], device=options.device)


def float_twin(model: nn.RNNBase) -> nn.Module:
    sizes = model.input_size, model.hidden_size, model.num_layers
    twin = getattr(mylib, model.mode)(*sizes, device=model.weight_ih_l0.device)
    twin.load_state_dict(model.state_dict())
    return twin


def inference(model: Callable[..., Any], x: Tensor) -> Work:
    def work() -> Tensor:
        # As users run it: on a GPU, plain float goes to cuDNN.
        with torch.no_grad(), mylib.backend("auto" if x.is_cuda else "native"):
            return model(x)[0]

    return work


def training(model: nn.Module, x: Tensor) -> Work:
    def work() -> Tensor:
        model.zero_grad()
        with mylib.backend("auto" if x.is_cuda else "native"):
            y = model(x)[0]
            y.square().mean().backward()
        return y.detach()

    model.train()
    return work


def onnx_runtime(
    model: nn.Module, x: Tensor, int8: bool, options: Options, state: Any = None
) -> Callable[[], Any]:
    """With `int8`, after its own dynamic quantizer. The work returns its outputs as they come."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    parts = () if state is None else (state,) if isinstance(state, Tensor) else state
    feed = {name: tensor.numpy() for name, tensor in zip("xhc", (x, *parts), strict=False)}
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    # Its threads spin within a run, as by default, but not on into the next contender's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (x, state), path, dynamo=False, input_names=list(feed))
        if int8:
            quantize_dynamic(path, path, per_channel=True, reduce_range=True)
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def torch_ao(model: nn.RNNBase, qconfig: Any = None) -> nn.Module:
    """torch.ao's quantizable LSTM: plain float, or else prepared under `qconfig`."""
    source = copy.deepcopy(model)
    source.qconfig = qconfig
    return quantizable.LSTM.from_float(source)


def torch_ao_static(model: nn.RNNBase, x: Tensor) -> Work:
    observed = torch_ao(model, quantization.default_qconfig)
    inference(observed, x[:20])()
    run = inference(
        quantization.convert(observed), torch.quantize_per_tensor(x, 1 / 32, 128, torch.quint8)
    )
    return lambda: run().dequantize()


def sqnr(actual: Any, expected: Any) -> float:
    return float(10 * torch.log10(expected.square().sum() / (actual - expected).square().sum()))


def race(
    contenders: dict[str, Work], expected: Tensor, least: float, options: Options
) -> dict[str, float]:
    """Times them once mylib's outputs are known to reach `least` dB."""
    for name, work in contenders.items():
        if name.startswith("mylib") and not sqnr(work(), expected) >= least:
            raise SystemExit(f"{name} gives wrong results")
    return timing.race(contenders, options)


def cpu_peers(options: Options) -> bool:
    return options.device.type == "cpu"


def time_float(model: nn.RNNBase, x: Tensor, options: Options) -> dict[str, float]:
    contenders = {"mylib": inference(float_twin(model), x), f"nn.{model.mode}": inference(model, x)}
    if cpu_peers(options):
        contenders["ONNX Runtime"] = onnx_runtime(model, x, False, options)
    if options.torch_ao:
        contenders["torch.ao"] = inference(torch_ao(model), x)
    return race(contenders, inference(model, x)(), 90, options)


def time_int8(model: nn.RNNBase, x: Tensor, options: Options) -> dict[str, float]:
    contenders = {
        "mylib": inference(mylib.quantize_rnn(model, qconfig=mylib.QConfig(0)), x),
        f"nn.{model.mode}": inference(model, x),
    }
    if cpu_peers(options):
        contenders["ONNX Runtime's quantizer"] = onnx_runtime(model, x, True, options)
        dynamic = quantization.quantize_dynamic(nn.Sequential(model), {type(model)})[0]
        contenders["torch dynamic"] = inference(dynamic, x)
    if options.torch_ao:
        contenders["torch.ao static"] = torch_ao_static(model, x)
    return race(contenders, inference(model, x)(), 35, options)


def time_training(model: nn.RNNBase, x: Tensor, options: Options) -> dict[str, float]:
    contenders = {"mylib": training(float_twin(model), x), f"nn.{model.mode}": training(model, x)}
    if options.torch_ao:
        contenders["torch.ao"] = training(torch_ao(model), x)
    return race(contenders, inference(model, x)(), 90, options)


def time_aware(model: nn.RNNBase, x: Tensor, options: Options) -> dict[str, float]:
    aware = getattr(mylib, model.mode).from_float(model.train())
    contenders = {"mylib": training(aware, x), f"nn.{model.mode} float": training(model, x)}
    if options.torch_ao:
        contenders["torch.ao"] = training(torch_ao(model, quantization.default_qat_qconfig), x)
    return race(contenders, inference(model, x)(), 35, options)


def time_export(model: nn.RNNBase, x: Tensor, options: Options) -> dict[str, float]:
    int8 = onnx_runtime(mylib.quantize_rnn(model, qconfig=mylib.QConfig(0)), x, False, options)
    contenders = {
        "mylib": lambda: torch.from_numpy(int8()[0]),
        "Float export": onnx_runtime(model, x, False, options),
    }
    return race(contenders, inference(model, x)(), 35, options)


def time_bfloat16(model: nn.RNNBase, x: Tensor, options: Options) -> dict[str, float]:
    expected, ours, x = inference(model, x)(), float_twin(model).bfloat16(), x.bfloat16()

    def by_default() -> Tensor:
        with torch.no_grad(), mylib.backend("auto"):
            return ours(x)[0]

    contenders = {"mylib": by_default, f"nn.{model.mode}": inference(model.bfloat16(), x)}
    return race(contenders, expected, 30, options)


def time_threads(model: nn.RNNBase, x: Tensor, options: Options) -> dict[str, float]:
    run = inference(mylib.quantize_rnn(model, qconfig=mylib.QConfig(0)), x)

    def with_threads(count: int) -> Work:
        return lambda: (torch.set_num_threads(count), run())

    times = timing.race(
        {"mylib": with_threads(options.threads), "one thread": with_threads(1)}, options
    )
    torch.set_num_threads(options.threads)
    return times


def print_times(title: str, rows: dict[str, dict[str, float]], unit: float = 1) -> None:
    """Each peer's time comes with how many times mylib's it is."""
    names = list(next(iter(rows.values())))
    lines = [
        [label, milliseconds(times["mylib"] * unit)]
        + [f"{milliseconds(times[n] * unit)} ({times[n] / times['mylib']:.2f}×)" for n in names[1:]]
        for label, times in rows.items()
    ]
    last = [timing.mean_and_worst(t[n] / t["mylib"] for t in rows.values()) for n in names[1:]]
    timing.print_table([title, *names], [*lines, ["Mean, worst", "", *last]])


def over_shapes(title: str, measure: Callable[..., dict[str, float]]) -> Callable[[Options], None]:
    def part(options: Options) -> None:
        shapes = timing.draw(options, (30, 200), (1, 64), (32, 512), (64, 640), (1, 3))
        print_times(
            title, {",".join(map(str, s)): measure(*problem(s, options), options) for s in shapes}
        )

    return part


def long_sequences(options: Options) -> None:
    rows = []
    for steps in (100, 1000, 10000):
        model, x = problem((steps, *SMALL[1:]), options)
        ours, kept = float_twin(model), []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            ours(x)
        memory = sum(tensor.nbytes for tensor in kept if not isinstance(tensor, nn.Parameter))
        contenders = [
            inference(ours, x),
            inference(mylib.quantize_rnn(model, qconfig=mylib.QConfig(0)), x),
            training(ours, x),
        ]
        times = timing.race(dict(zip("abc", contenders, strict=True)), options)
        rows.append(
            [
                steps,
                *(f"{t / steps * 1e6:.1f}" for t in times.values()),
                f"{memory / steps / 1024:.1f}",
            ]
        )
    header = ["Steps", "Float, µs a step", "Int8", "Training", "Kept for backward, KB a step"]
    timing.print_table(header, rows)


def calibration(options: Options) -> None:
    """An LSTM with one loud input feature, so that calibration has to search."""
    model, x = problem(DEEP, options)
    x[..., 0] *= 1000
    with torch.no_grad():
        model.weight_ih_l0[:, 0] /= 1000
    float_pass = timing.race({"": inference(model, x)}, options)[""]
    started = time.perf_counter()
    report = mylib.quantize_rnn(model, [x]).report()
    seconds = time.perf_counter() - started
    raised = [name for name, kind in report["precisions"].items() if kind != "int8"]
    print(f"Calibration raises {raised} in {seconds / float_pass:.1f} float passes' time.\n")


def ceiling(options: Options) -> None:
    steps, batch, inputs, hidden, _ = WIDE
    model, x = problem(WIDE, options)
    product, operations = timing.matrix_product(options.device)
    runs = {"float": float_twin(model), "int8": mylib.quantize_rnn(model, qconfig=mylib.QConfig(0))}
    times = timing.race({"mm": product, **{n: inference(m, x) for n, m in runs.items()}}, options)
    share = 8 * steps * batch * hidden * (inputs + hidden) / (operations / times["mm"])
    shares = ", ".join(f"{name} {share / times[name]:.0%}" for name in runs)
    print(f"Arithmetic rate on the last shape, as a share of torch.mm's in float32: {shares}.\n")


PARTS = {
    "float": over_shapes("Float inference", time_float),
    "int8": over_shapes("Int8 inference", time_int8),
    "training": over_shapes("Float training step", time_training),
    "aware": over_shapes("Quantization-aware step", time_aware),
    "export": over_shapes("Int8 export in ONNX Runtime", time_export),
    "bfloat16": over_shapes("Inference in bf16", time_bfloat16),
    "threads": over_shapes("Int8 by thread count", time_threads),
    "length": long_sequences,
    "calibration": calibration,
    "ceiling": ceiling,
}


def main() -> None:
    parser = timing.command_line(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--kind", choices=["LSTM", "GRU"], default="LSTM")
    parser.add_argument(
        "--torch-ao", action="store_true", help="add torch.ao's slow quantizable LSTM (CPU)"
    )
    options = parser.parse_args()
    # The peers warn of their own deprecation.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    timing.start(options)
    for name in options.parts:
        PARTS[name](options)


if __name__ == "__main__":
    main()
