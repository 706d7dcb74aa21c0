"""The small layers: the table branch, and the classifier that fuses the branches."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from fedad.config.backbone import Backbone, TableBranch
from fedad.models.dropout import Dropout
from fedad.models.tensors import Tensors

_REACH = 3.0  # standard deviations, either way, over which the pieces are spread


class Pieces(nn.Module):
    """A piecewise-linear encoding: how much of the way from 0 to a value lies in each interval.

    The intervals are fixed in standard deviations, since quantiles would need the clients' rows.
    The outer two are open, so no value is cut off.
    """

    low: Tensor
    high: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.width = 2 * _REACH / count
        edges = torch.linspace(-_REACH, _REACH, count + 1)
        edges[0], edges[-1] = -torch.inf, torch.inf
        self.register_buffer("low", edges[:-1], persistent=False)
        self.register_buffer("high", edges[1:], persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        start = self.low.clamp_min(0).minimum(self.high)
        return (values[..., None].clamp(self.low, self.high) - start).flatten(1) / self.width


def table_branch(settings: TableBranch, inputs: int, outputs: int) -> nn.Sequential:
    settings.check_size(inputs, outputs)
    widths = (inputs * settings.pieces, *settings.hidden)
    branch = nn.Sequential(Pieces(settings.pieces)) if settings.pieces > 1 else nn.Sequential()
    for before, after in pairwise(widths):
        branch.append(nn.Linear(before, after))
        if settings.batch_norm:
            branch.append(nn.BatchNorm1d(after))
        branch.extend([nn.ReLU(), Dropout(settings.dropout, after)])
    return branch.append(nn.Linear(widths[-1], outputs))


class LinearPerImage(nn.Module):
    """`nn.Linear` on the features of several images, with a tensor of weights for each."""

    def __init__(self, whole: nn.Linear, images: int) -> None:
        super().__init__()
        parts = whole.weight.detach().chunk(images, dim=1)
        self.weight = nn.ParameterList(
            part.clone(memory_format=torch.contiguous_format) for part in parts
        )
        self.bias = whole.bias

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, torch.cat(list(self.weight), dim=1), self.bias)


class Head(nn.Module):
    """From pooled image `features` and the table branch's `embedding` to raw outputs.

    For a person without an image, the image branch contributes zeros. Of several images, each
    has a stretch of `features`, and a missing one's stretch contributes nothing.
    """

    center: Tensor
    scale: Tensor

    def __init__(self, backbone: Backbone, features: int, outputs: int, images: int = 1) -> None:
        super().__init__()
        joins = backbone.reads_table and backbone.fusion == "concat"
        self.branch_width = backbone.embedding if joins else outputs
        self.image = None
        if features:
            self.register_buffer("center", torch.zeros(features))
            self.register_buffer("scale", torch.ones(features))
            linear = nn.Linear(features, self.branch_width)
            if backbone.standardize and not joins:
                # This is logistic regression, which would carry a random start along as noise.
                nn.init.zeros_(linear.weight)
            layer = LinearPerImage(linear, images) if images > 1 else linear
            self.image = nn.Sequential(Dropout(backbone.dropout, features), layer)
        branches = 2 if features else 1
        self.join = nn.Linear(branches * self.branch_width, outputs) if joins else None

    def forward(self, signals: Tensors) -> Tensor:
        branches = self._branches(signals)
        if self.join is None:
            return sum(branches[1:], branches[0])
        return self.join(torch.cat(branches, dim=1).relu())

    def _branches(self, signals: Tensors) -> list[Tensor]:
        table = [signals["embedding"]] if "embedding" in signals else []
        if self.image is None:
            return table
        if "image_branch" in signals:  # another party has computed it
            return [signals["image_branch"], *table]
        if "features" not in signals:
            return [torch.zeros_like(table[0]), *table]
        return [self.image_branch(signals["features"], signals.get("has_image")), *table]

    def image_branch(self, features: Tensor, has_image: Tensor | None) -> Tensor:
        """The last values that depend on the image alone."""
        assert self.image is not None
        image = self.image(self.standardized(features, has_image))
        if has_image is None:
            return image
        return image * has_image.view(len(image), -1).amax(dim=1, keepdim=True)

    def standardized(self, features: Tensor, has_image: Tensor | None) -> Tensor:
        """The input of the image's linear layer, with zeros for each missing image."""
        values = (features - self.center.to(features)).div_(self.scale.to(features))
        if has_image is None:
            return values
        present = has_image.view(len(values), -1, 1)
        return (values.unflatten(1, (present.shape[1], -1)) * present).flatten(1)
