"""Figure 1's extra negatives: patches of the anchor (Ge et al., 2021), and Gaussian noise."""

import torch
from torch import Tensor

import ocsvm_contrastive as oc


def non_semantic(encoder: oc.Encoder, views: Tensor) -> Tensor:
    """Tile a canvas with square patches from random places in each view, of one side per view."""
    N, S, device = len(views), views.shape[-1], views.device
    side = torch.randint(max(S // 16, 1), S * 10 // 32 + 1, (N, 1), device=device)  # 2–10 of 32
    pixel = torch.arange(S, device=device)
    tile, offset = pixel // side, pixel % side  # [N, S]
    corners = (torch.rand(2, N, S, S, device=device) * (S - side + 1)[..., None]).long()
    view = torch.arange(N, device=device)[:, None, None]
    top, left = corners[:, view, tile[:, :, None], tile[:, None]]
    return views[view, :, top + offset[:, :, None], left + offset[:, None]].permute(0, 3, 1, 2)


def gaussian(encoder: oc.Encoder, views: Tensor) -> Tensor:
    return encoder.mean + encoder.std * torch.randn_like(views)


KINDS = {"non-semantic": non_semantic, "gaussian": gaussian}


@torch.no_grad()
def add(kind: str, encoder: oc.Encoder, views: Tensor) -> Tensor:
    """One negative for each anchor."""
    z = encoder.eval()(KINDS[kind](encoder, views))  # kept out of BatchNorm's statistics
    encoder.train()
    return z[:, None]
