"""The tour and the first import, in a real Jupyter kernel."""

import os
from pathlib import Path

import pytest

from tests.loader.install import is_running, wait_until

pytestmark = pytest.mark.slow

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("run", [False, True], ids=["as stored", "run again"])
@pytest.mark.end_to_end
def test_the_tour_shows_pictures_and_tables(run):
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", 4)
    if run:
        nbclient.NotebookClient(notebook, timeout=600).execute(
            env=os.environ | {"PYTHONPATH": str(ROOT)}
        )
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum("image/png" in data for data in shown) == 3
    assert sum("<table" in data.get("text/html", "") for data in shown) == 2


def test_the_build_shows_progress_and_survives_an_interrupt(install):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env=install.environment, cwd=install.root)
    try:
        (install.tools / "hold").touch()
        request = client.execute("import mylib")
        wait_until(install.compilers)
        manager.interrupt_kernel()
        # A kernel that starts slowly is greeted several times, and those answers come first.
        while (reply := client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != request:
            pass
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert not any(map(is_running, install.compilers()))
        install.release()
        said = []
        again = "import mylib; assert mylib.status().cpu.backend == 'native'"
        reply = client.execute_interactive(
            again,
            timeout=300,
            output_hook=lambda message: said.append(message["content"].get("text")),
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    assert "built: tiny for cpu" in "".join(filter(None, said))
