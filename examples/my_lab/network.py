"""A network is any `nn.Module` from images to feature maps or vectors. fedad adds the head."""

from torch import nn


def small_cnn(width: int = 8, dropout: float = 0.1) -> nn.Module:
    """Takes grey images from 0 to 1, shaped (batch, 1, height, width)."""
    return nn.Sequential(
        _block(1, width),
        _block(width, 2 * width),
        nn.Dropout2d(dropout),
        _block(2 * width, 4 * width),
    )


def _block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())
