"""`python -c` in a fork of a process that has imported torch already, which saves seconds each."""

import multiprocessing
import os
import sys

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch"])


def _run(code, environment, folder, output, errors):
    assert "mylib" not in sys.modules
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    for number, path in ((1, output), (2, errors)):
        os.dup2(os.open(path, os.O_WRONLY), number)
    exec(code, {"__name__": "__main__"})


class Forked:
    """With as much of `Popen`'s interface as the tests use."""

    def __init__(self, code, environment, folder, errors):
        self._output = errors.with_suffix(".out")
        self._output.touch()
        arguments = code, environment, folder, self._output, errors
        self._process = _context.Process(target=_run, args=arguments)
        self._process.start()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()

    def communicate(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, "timed out"
        return self._output.read_text(), None
