"""The models of docs/your-model.md, each with a source of labelled batches, for timing svm_loss."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ocsvm_contrastive as oc


class Problem(NamedTuple):
    model: nn.Module
    batch: Callable[[], tuple[Any, Tensor]]  # views, and their labels
    forward: Callable[[Any, Any], Tensor] | None = None
    lr: float = 0.001  # Adam's


def mlp(images: oc.Images, device: torch.device) -> Problem:
    """Two layers on 20 coordinates, ten of which are noise."""

    def batch() -> tuple[Tensor, Tensor]:
        noise = 2 * torch.randn(64, 20) * (torch.arange(20) >= 10)
        views = torch.randn(32, 20).repeat(2, 1) + noise
        return views.to(device), torch.arange(32).repeat(2)

    model = nn.Sequential(nn.Linear(20, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 16))
    return Problem(model.to(device), batch, lr=0.01)


def resnet(images: oc.Images, device: torch.device) -> Problem:
    """The last stage of a pretrained ResNet-18, on 40 labelled images at 96 px."""
    import timm
    from torchvision.transforms import Normalize, Resize

    def batch() -> tuple[Tensor, Tensor]:
        chosen = torch.randperm(len(images.train))[:40]
        return Resize(96)(images.train[chosen] / 255).to(device), images.train_labels[chosen]

    net: Any = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    net.requires_grad_(False)
    net.layer4.requires_grad_()
    standardise = Normalize(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
    return Problem(nn.Sequential(standardise, net).eval().to(device), batch)


def text(images: oc.Images, device: torch.device) -> Problem:
    """All of MiniLM, on 16 pairs of made-up sentences that share half their words."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=str(device))
    words = sorted(word for word in model.tokenizer.get_vocab() if word.isalpha())
    generator = random.Random(0)

    def batch() -> tuple[Any, Tensor]:
        topics = [generator.sample(words, 6) for _ in range(16)]
        sentences = [" ".join(topic + generator.sample(words, 6)) for topic in topics + topics]
        tokens = model.tokenizer(sentences, padding=True, return_tensors="pt")
        return {name: x.to(device) for name, x in tokens.items()}, torch.arange(16).repeat(2)

    def forward(model: Any, tokens: dict[str, Tensor]) -> Tensor:
        return model(dict(tokens))["sentence_embedding"]

    return Problem(model.train(), batch, forward, lr=2e-5)


MODELS = {"mlp": mlp, "resnet": resnet, "text": text}
NEEDS = {"resnet": "timm", "text": "sentence_transformers"}
