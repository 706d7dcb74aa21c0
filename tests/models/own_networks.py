"""Networks as users write them."""

import torch
from torch import nn
from torch.nn import functional


class Plain(nn.Module):
    """Operations between its layers, dropout of both kinds, and a `view`."""

    def __init__(self, width=4, channels=1):
        super().__init__()
        widths = [channels, *[width] * 5]
        self.convs = nn.ModuleList(nn.Conv2d(c, width, 3, 2, 1) for c in widths[:-1])
        self.norm, self.drop, self.out = nn.BatchNorm2d(width), nn.Dropout(0.2), nn.LazyLinear(6)

    def forward(self, x):
        x = self.norm(self.convs[0](x))
        for conv in self.convs[1:]:
            x = conv(functional.leaky_relu_(x))
        return self.out(self.drop(functional.dropout(x.view(x.size(0), -1), 0.1, self.training)))


class Centre(nn.Module):
    """Assigns one buffer anew at each step, and counts in another."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.mean = 0.5 * self.mean + 0.5 * x.detach().mean()
            self.steps += 1
        return x - self.mean


def stateful():
    return nn.Sequential(nn.Conv2d(1, 4, 4, 4), Centre(), nn.Tanh(), nn.Conv2d(4, 4, 3))


class StatefulRoot(Centre):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 4, 4, 4), nn.Conv2d(4, 4, 3))

    def forward(self, x):
        return self.layers(super().forward(x))


class Skip(nn.Module):
    """The image goes around every layer, where autograd sees it or where it does not."""

    def __init__(self, detach=False):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Conv2d(1, 1, 3, padding=1) for _ in range(5)))
        self.detach = detach

    def forward(self, x):
        return self.layers(x) + (x.detach() if self.detach else x)


def tied():
    layers = [nn.Conv2d(1, 4, 4, 4), *(nn.Conv2d(4, 4, 3, padding=1) for _ in range(4))]
    layers[3].weight = layers[1].weight
    return nn.Sequential(*layers)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(1, 16, 16, 16)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True) for _ in range(4))
        )

    def forward(self, x):
        return self.blocks(self.embed(x).flatten(2).transpose(1, 2))


def vectors():
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(8))


def wide():
    """Its frozen layers are too large to be stored with each run."""
    return nn.Sequential(nn.Conv2d(1, 128, 16, 16), nn.ReLU(), nn.Conv2d(128, 8, 1))


class Pair(nn.Module):
    def forward(self, x):
        return x, x


def monai_resnet():
    from monai.networks.nets import ResNet

    return ResNet("basic", [1] * 4, [4] * 4, n_input_channels=1, conv1_t_stride=4, num_classes=5)
