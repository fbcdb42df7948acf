"""Compiles and links every family for arm64 macOS against torch's wheel, on any machine.

It needs the `compiler` extra, and runs nothing that it builds.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from mylib._build import isa, recipe, zig


def fetch_torch(folder: Path) -> Path:
    version = str(torch.__version__).partition("+")[0]
    options = "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"
    target = "--platform", "macosx_15_0_arm64", "--target", str(folder)
    install = [sys.executable, "-m", "pip", "install", *options, *target, f"torch=={version}"]
    subprocess.run(install, check=True)
    return folder / "torch"


def main() -> None:
    compiler = zig.command("darwin", "arm64") or sys.exit("install mylib's `compiler` extra")
    flags = zig.flags([*recipe.HOST_FLAGS, *isa.FLAGS["neon_dot"], "-std=c++17", "-shared"])
    with tempfile.TemporaryDirectory() as folder:
        home, sources = fetch_torch(Path(folder)), Path(str(recipe.SOURCE_ROOT))
        (wheel,) = Path(folder).glob("torch-*.dist-info/WHEEL")
        print(*re.findall(r"macosx\w+", wheel.read_text()), "for", compiler[3])
        for family in recipe.families():
            units = [sources / unit for unit in recipe.for_cpu(family).units]
            paths = "-I", sources, "-isystem", home / "include", home / "lib/libtorch_cpu.dylib"
            library = Path(folder, f"{family}.dylib")
            subprocess.run([*compiler, *flags, *units, *paths, "-o", library], check=True)
            print(f"{family}: {library.stat().st_size} bytes", flush=True)


if __name__ == "__main__":
    main()
