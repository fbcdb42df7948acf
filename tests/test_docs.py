"""The docs' code runs, and the porting recipes are right."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from torch.nn.functional import pad

import mylib
from tests.correlation import definition

ROOT = Path(__file__).parents[1]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run(page):
    names = {"__name__": "docs"}
    for block in blocks_of(page):
        exec(compile(block, str(page), "exec"), names)
    return names


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


# test_package.py runs the README's.
@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES[1:])), ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for peer in re.findall(
        r"^(?:from|import) (timm|torchvision|transformers)", page.read_text("utf-8"), re.MULTILINE
    ):
        pytest.importorskip(peer)
    assert set(run(page)) > {"__name__", "__builtins__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def displaced_products(a, b, displacements):
    reach, (height, width) = max(displacements), a.shape[2:]
    padded = pad(b, [reach] * 4)
    return torch.stack(
        [
            (a * padded[..., reach + y :, reach + x :][..., :height, :width]).sum(1)
            for y, x in itertools.product(displacements, repeat=2)
        ],
        1,
    )


def test_each_call_in_the_table_of_models_equals_the_definition():
    table = (ROOT / "docs" / "correlation.md").read_text("utf-8")
    calls = re.findall(r"`((?:local_correlation|volume_lookup)\(.*\))` \|$", table, re.MULTILINE)
    shapes = dict.fromkeys(("f1", "f2"), (2, 4, 5, 6)) | {"xy": (2, 2, 5, 6), "window": (9, 2)}
    shapes |= dict.fromkeys(("fixed", "moving", "video", "volume"), (2, 4, 3, 5, 6))
    shapes |= dict.fromkeys(("dilation", "disparity"), (2, 1, 5, 6)) | {"taps": (2, 9, 2, 5, 6)}
    shapes |= {"tracks": (2, 4, 7), "support": (2, 4, 7, 49), "points": (2, 2, 7)}
    names = {name: torch.rand(shape, dtype=torch.float64) * 4 for name, shape in shapes.items()}
    names |= {"r": 1, "C": 4, "ii": torch.tensor([1, 0]), "jj": torch.tensor([1, 1])}
    assert len(calls) > 10
    for call in calls:
        torch.testing.assert_close(
            *(eval(call, vars(each) | names) for each in (mylib, definition))
        )


@pytest.mark.slow
def test_porting_recipes():
    pytest.importorskip("torchvision")
    recipes = run(ROOT / "docs" / "correlation.md")
    a, b = torch.randn(2, 2, 3, 7, 8)
    expected = displaced_products(a, b, range(-4, 5, 2)) / 3
    torch.testing.assert_close(recipes["flownet2_correlation"](a, b, 5, 2), expected)
    expected = displaced_products(a, b, range(-2, 3)).unflatten(1, (5, 5))
    torch.testing.assert_close(recipes["mmcv_correlation"](a, b, 2), expected)
