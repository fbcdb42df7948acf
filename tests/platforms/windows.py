"""What the loader promises on Windows. `make windows` runs this under Wine."""

import os
import subprocess
import sys

from mylib._build import cache
from mylib._build.loader import state


def test_the_libraries_were_checked_before_they_were_loaded():
    assert len(state.loaded) == 5
    for library in state.loaded.values():
        assert library.read_bytes()[:2] == b"MZ"
        assert cache.note(library.parent, "checked0").read_text() == ""


def test_clear_leaves_a_loaded_library_s_entry_whole():
    command = [sys.executable, "-m", "mylib", "clear"]
    root = next(iter(state.loaded.values())).parent.parent
    before = sorted(root.glob("mylib-*-cpu-*/*"))
    done = subprocess.run(command, input=b"", capture_output=True, env=os.environ)
    assert done.returncode == 1 and b"are in use" in done.stderr
    assert {each.parent for each in state.loaded.values()} <= {each.parent for each in before}
    for library in state.loaded.values():
        assert cache._is_sound(library.parent) and cache.note(library.parent, "checked0").exists()
