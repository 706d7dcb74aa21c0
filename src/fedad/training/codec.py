"""The form in which activations and gradients cross the cut."""

from dataclasses import dataclass

import torch

from fedad.models.tensors import Tensors

_RANGE = ":range"


@dataclass(frozen=True)
class ActivationCodec:
    """Packing cuts tensors off from the sender's autograd graph and can reduce them to 8 bits.

    Each sample is quantised over its own range, which travels with it as two floats.
    """

    quantize: bool
    dtype: torch.dtype  # of feature maps

    def pack(self, signals: Tensors) -> Tensors:
        packet = {}
        for name, signal in signals.items():
            packet[name] = signal = signal.detach()
            if self.quantize and signal.ndim > 1:
                values, within = signal.float(), tuple(range(1, signal.ndim))
                low = values.amin(within, keepdim=True)
                step = ((values.amax(within, keepdim=True) - low) / 255).clamp_min(1e-30)
                packet[name] = (values - low).div_(step).round_().to(torch.uint8)
                packet[name + _RANGE] = torch.stack([low, step])
        return packet

    def unpack(self, packet: Tensors) -> Tensors:
        signals = {name: t.detach() for name, t in packet.items() if not name.endswith(_RANGE)}
        for name, codes in signals.items():
            if name + _RANGE in packet:
                low, step = packet[name + _RANGE]
                values = codes.float().mul_(step).add_(low)
                signals[name] = values.to(self.dtype) if values.ndim > 2 else values
        return signals
