"""Batched views against torchvision's one-image transforms."""

import itertools

import pytest
import torch
import torchvision.transforms.v2 as T
from scipy.stats import ks_2samp

import ocsvm_contrastive as oc


@pytest.mark.parametrize("side, size", [(32, 32), (96, 64), (40, 8)])
def test_each_crop_equals_torchvisions(side, size):
    x = torch.rand(16, 3, side, side)
    boxes, flips = oc._crop_boxes(x, 0.08), torch.arange(16) < 8
    crops = oc._resized_crop(255 * x, boxes, flips, size)
    for image, box, flip, ours in zip(x, boxes.int(), flips, crops, strict=True):
        theirs = T.functional.resized_crop(image, *box.tolist(), [size, size], antialias=True)
        assert torch.allclose(ours, theirs.flip(2) if flip else theirs, atol=2e-5)


def test_crop_boxes_have_torchvisions_distribution():
    image = torch.zeros(3, 32, 32)
    theirs = [T.RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    ours, theirs = oc._crop_boxes(image.expand(3000, 3, 32, 32), 0.2), torch.tensor(theirs)
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= 32).all()
    for a, b in [*zip(ours.T, theirs.T, strict=True), (ours[:, 2:].prod(1), theirs[:, 2:].prod(1))]:
        assert ks_2samp(a, b).pvalue > 0.01


def test_jitter_equals_torchvisions_in_all_24_orders():
    orders = torch.tensor(list(itertools.permutations(range(4))))
    x, factors, hue = torch.rand(24, 3, 8, 8), 0.6 + 0.8 * torch.rand(24, 3), torch.rand(24) - 0.5
    x[:, :, 0, :2] = torch.tensor([0.0, 0.5])  # black and grey have no hue
    names = ["adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue"]
    for i, ours in enumerate(oc._jitter(x, factors, hue, orders)):
        theirs = x[i]
        for op in orders[i]:
            theirs = getattr(T.functional, names[op])(theirs, float([*factors[i], hue[i]][op]))
        assert torch.allclose(ours, theirs, atol=1e-5)


def test_whole_views_have_the_distribution_of_torchvisions_pipeline():
    ramp = torch.linspace(0.4, 1, 8).expand(8, 8)
    image = (ramp * torch.tensor([220, 120, 60]).view(3, 1, 1)).byte()
    jitter = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
    crop = T.RandomResizedCrop(8, (0.2, 1))
    pipeline = T.Compose([crop, T.RandomHorizontalFlip(), jitter, T.RandomGrayscale(0.2)])
    theirs = torch.stack([pipeline(image / 255) for _ in range(1500)])
    ours = oc.augment(image.expand(6000, 3, 8, 8), 8)
    for statistic in (
        lambda x: x.mean((1, 2, 3)),  # brightness
        lambda x: (x[..., 0] - x[..., -1]).mean((1, 2)),  # flip, crop and contrast
        lambda x: (x[:, 0] - x[:, 2]).mean((1, 2)),  # saturation and grey
        lambda x: (x[:, 1] - x[:, 2]).mean((1, 2)),  # hue
    ):
        assert ks_2samp(*(statistic(x).round(decimals=4) for x in (ours, theirs))).pvalue > 0.01


def test_strength_zero_leaves_images_as_they_are():
    images = torch.randint(256, (32, 3, 16, 16), dtype=torch.uint8)
    assert torch.allclose(oc.augment(images, 16, 0), images / 255, atol=1e-5)
