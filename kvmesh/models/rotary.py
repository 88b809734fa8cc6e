"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from kvmesh.shapes import Rotary


def angle_table(rotary: Rotary, head_size: int, positions: int) -> Tensor:
    """[positions, head size]: cosines, then sines.

    Angles are float32, as in training. Their cosines are taken in float64, so that the table does
    not depend on its length or on the machine's vector instructions.
    """
    frequencies = 1.0 / rotary.theta ** (torch.arange(0, head_size, 2).float() / head_size)
    if rotary.kind == "linear":
        frequencies = frequencies / rotary.factor
    elif rotary.kind == "llama3":
        # Waves that turn often within the trained context are kept, and slow ones are stretched.
        turns = rotary.original_positions / (2 * math.pi / frequencies)
        low, high = rotary.low_frequency_factor, rotary.high_frequency_factor
        kept = ((turns - low) / (high - low)).clamp(0, 1).nan_to_num(0)
        frequencies = (1 - kept) * frequencies / rotary.factor + kept * frequencies
    angles = torch.outer(torch.arange(positions).float(), frequencies).double()
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1)
