"""Every public name has an example that runs, and a place on the page of names."""

import doctest
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import mylib


@pytest.mark.parametrize("name", mylib.__all__)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"torch": torch, "nn": nn, "mylib": mylib, "__name__": "example"}
    scope |= {each: getattr(mylib, each) for each in mylib.__all__}
    value, said = getattr(mylib, name), []
    assert ">>> " in value.__doc__
    if "from transformers" in value.__doc__:
        pytest.importorskip("transformers")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(value, name, module=False, globs=scope):
        runner.run(example, out=said.append)
    assert runner.tries and not runner.failures, "".join(said)


def test_the_page_of_names_lists_them_all():
    page = (
        (Path(__file__).parents[1] / "docs" / "api.md")
        .read_text("utf-8")
        .partition("## Arguments")[0]
    )
    cells = re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(mylib.__all__)
