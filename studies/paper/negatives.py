"""Figure 1's extra negatives: patches of the anchor (Ge et al., 2021), and Gaussian noise."""

import torch
from torch import Tensor

import ocsvm_contrastive as oc


def non_semantic(encoder: oc.Encoder, views: Tensor) -> Tensor:
    """Tile a canvas with square patches from random places in each view, of one side per view."""
    count, _, _, size = views.shape
    device = views.device
    shortest = max(size // 16, 1)  # from 2 to 10 px, of 32
    longest = size * 10 // 32
    side = torch.randint(shortest, longest + 1, (count, 1), device=device)
    pixel = torch.arange(size, device=device)
    tile = pixel // side  # [count, size]
    offset = pixel % side
    room = (size - side + 1)[..., None]
    corners = (torch.rand(2, count, size, size, device=device) * room).long()  # one for each tile
    view = torch.arange(count, device=device)[:, None, None]
    top, left = corners[:, view, tile[:, :, None], tile[:, None]]
    rows = top + offset[:, :, None]
    columns = left + offset[:, None]
    return views[view, :, rows, columns].permute(0, 3, 1, 2)


def gaussian(encoder: oc.Encoder, views: Tensor) -> Tensor:
    return encoder.mean + encoder.std * torch.randn_like(views)


KINDS = {"non-semantic": non_semantic, "gaussian": gaussian}


@torch.no_grad()
def add(kind: str, encoder: oc.Encoder, views: Tensor) -> Tensor:
    """One negative for each anchor."""
    z = encoder.eval()(KINDS[kind](encoder, views))  # kept out of BatchNorm's statistics
    encoder.train()
    return z[:, None]
