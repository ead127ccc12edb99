import math

import torch
from hypothesis import given
from oracles import layers

from orthokit.operators import Geometry, from_taps, half_spectrum, to_taps


@given(layer=layers())
def test_taps_hold_each_weight_once(layer):
    geometry = Geometry.of(layer)
    taps = to_taps(layer.weight, geometry)
    assert taps.count_nonzero() == layer.weight.numel()
    assert torch.equal(from_taps(taps, geometry), layer.weight)


def test_half_spectrum_and_its_conjugates_are_the_fft():
    kernel, grid = torch.randn(3, 2, dtype=torch.float64), (5, 3)
    half = half_spectrum((3, 2), 0, 8) @ kernel.flatten().cdouble()
    whole = torch.fft.fftshift(torch.fft.fft2(kernel, grid)).flatten()
    torch.testing.assert_close(half, whole[math.prod(grid) // 2 :])
    torch.testing.assert_close(half.conj().flip(0), whole[:8])
