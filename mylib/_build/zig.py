"""The clang in the ziglang wheel, which the `compiler` extra installs."""

import importlib.util
import os
import platform
import shutil
import sys
from collections.abc import Sequence

# The folder in the cache where zig keeps its C++ runtime, which takes a minute to build.
CACHE = "mylib-zig"
# The oldest systems that torch's wheels support.
_SYSTEMS = {"win32": "windows-gnu", "darwin": "macos.11.0", "linux": "linux-gnu.2.28"}


def command(system: str = "", machine: str = "") -> list[str] | None:
    """Without a target and a baseline, zig would use all that this CPU has."""
    system, machine = system or sys.platform, machine or platform.machine().lower()
    package = importlib.util.find_spec("ziglang")
    program = package and package.origin and shutil.which("zig", path=os.path.dirname(package.origin))
    if not program or system not in _SYSTEMS:
        return None
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    target = f"{machine}-{_SYSTEMS[system]}"
    return [os.path.abspath(program), "c++", "-target", target, "-mcpu=baseline", "-g0", "-s"]


def is_zig(compiler: Sequence[str]) -> bool:
    return "c++" in compiler[1:] and any("zig" in os.path.basename(word) for word in compiler)


def flags(host_flags: Sequence[str]) -> list[str]:
    """It has its own way to name an ARM processor's features."""
    return [flag.replace("-march=armv8.2-a+", "-mcpu=baseline+") for flag in host_flags]
