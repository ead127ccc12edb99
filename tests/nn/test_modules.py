"""Each module against a direct implementation."""

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d
from torch.testing import assert_close

import orthokit as ok


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dim", [1, 2, -1])
def test_maxmin_and_its_gradient_are_those_of_a_sort(dim, training):
    x, weights = normal(3, 4, 6, 2).requires_grad_(), normal(3, 4, 6, 2).flip(0)
    expected = torch.cat(torch.stack(x.chunk(2, dim)).sort(0, descending=True).values.unbind(), dim)
    actual = ok.nn.MaxMin(dim).train(training)(x)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, x, weights), torch.autograd.grad(expected, x, weights))


def test_maxmin_has_second_derivatives():
    assert torch.autograd.gradgradcheck(ok.nn.MaxMin(), normal(3, 4).requires_grad_())


@pytest.mark.parametrize("dim", [1, -1])
def test_batch_centre_is_batch_norm_without_its_scale(dim):
    centre, norm = ok.nn.BatchCentre(3, dim).double(), nn.BatchNorm1d(3, eps=1e-30).double()
    centre.bias.data = normal(3)
    for size in (4, 5):
        x = (normal(size, 3, 7) + 2).requires_grad_()
        actual = centre(x.movedim(1, dim)).movedim(dim, 1)
        assert_close(actual, norm(x) * x.std((0, 2), correction=0)[:, None] + centre.bias[:, None])
        assert_close(torch.autograd.grad(actual.sum(), x)[0], torch.zeros_like(x))
    expected = x + (centre.bias - norm.running_mean)[:, None]
    assert_close(centre.eval()(x.movedim(1, dim)).movedim(dim, 1), expected)


def test_batch_centre_does_not_overflow_in_float16():
    assert not ok.nn.BatchCentre(1)(torch.full((1000, 1), 100, dtype=torch.float16)).any()


@pytest.mark.parametrize(("size", "padding"), [((8, 6), 0), ((6, 6), (1, 0))])
def test_patchify_and_a_matrix_are_a_strided_convolution(size, padding):
    x, kernel = normal(2, 5, *size), normal(7, 5, 4, 3)
    patches = ok.nn.Patchify((4, 3))(x)
    assert_close(patches, ok.nn.Patchify((4, 3), dim=-1)(x.movedim(1, -1)))
    actual = patches @ kernel.movedim(1, -1).flatten(1).T
    assert_close(actual.movedim(-1, 1), conv2d(x, kernel, stride=(4, 3), padding=padding))


@pytest.mark.parametrize(
    ("module", "cause"),
    [(ok.nn.MaxMin(), "is odd"), (ok.nn.BatchCentre(1), "1 channels"), (ok.nn.Patchify(2), "4 dimensions")],
)
def test_a_wrong_shape_is_named(module, cause):
    with pytest.raises(ok.InputError, match=cause):
        module(torch.zeros(2, 3, 4))
