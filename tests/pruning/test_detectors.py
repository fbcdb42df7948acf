"""Models of which only a part exports, or that export by another path."""

import copy

import pytest
import torch
from torch import nn

import mylib
from tests.pruning.models import Net, conv, image

pytestmark = pytest.mark.slow


def detector(after):
    def forward(m, x):
        features = m.backbone(x)
        scores = m.head(features).flatten()
        return after(scores) * m.second(features)

    backbone = nn.Sequential(conv(3, 32), nn.ReLU(), conv(32, 24))
    head = nn.Sequential(conv(24, 16), nn.ReLU(), conv(16, 1))
    return Net(forward, backbone=backbone, head=head, second=conv(24, 2)).eval()


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(
    "after",
    [
        lambda scores: 1 if scores.max() > -99 else 2,
        lambda scores: float(scores.detach().numpy().clip(1, 1).mean()),
        lambda scores: torch.stack([s * 0 + 1 for s in scores[:9][scores[:9] > -99]]).mean(),
    ],
)
def test_a_model_is_cut_as_far_as_it_exports(after, calibrated):
    model = detector(after)
    options = {"calibration": [image(8) for _ in range(4)]} if calibrated else {"importance": "l2"}
    summary = mylib.prune(model, image(), 0.5, **options).summary
    assert summary.widths["backbone.0"] == (32, 16) and summary.widths["head.0"] == (16, 8)
    assert "does not export" in summary.left_whole["backbone.2"]
    assert "after the part that exports" in summary.left_whole["second"]
    assert model(image(3)).shape[:2] == (3, 2)


@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_resnet50_fpn"])
def test_torchvision_s_detectors(name):
    detection = pytest.importorskip("torchvision.models.detection")
    sizes = {"min_size": 64, "max_size": 64, "rpn_post_nms_top_n_test": 9} if "rcnn" in name else {}
    model = getattr(detection, name)(weights_backbone=None, num_classes=3, **sizes).eval()
    before, after = mylib.prune(
        model, ([torch.rand(3, 64, 64)],), 0.3, importance="l2"
    ).summary.parameters
    assert sum(p.numel() for p in model.parameters()) == after < 0.8 * before
    assert model([torch.rand(3, 50, 70)])[0]["boxes"].shape[1] == 4


class CrossStage(nn.Module):
    """As YOLO's C2f."""

    def __init__(self):
        super().__init__()
        self.c, self.first, self.inner, self.last = 32, conv(3, 64), conv(32, 32), conv(96, 4)

    def forward(self, x, for_export=False):
        y = self.first(x)
        a, b = y.split((self.c, self.c), 1) if for_export else y.chunk(2, 1)
        return self.last(torch.cat([a, b, self.inner(b)], 1))


def test_a_width_that_only_the_export_path_reads_follows_its_channels():
    model, x = CrossStage(), image()
    fresh = copy.deepcopy(model)
    plan = mylib.prune(model, x, {"first": 0.5, "inner": 0.25}, importance="l2")
    assert (model.c, plan.apply(fresh).c) == (16, 16)
    assert torch.equal(model(x, for_export=True), model(x))
