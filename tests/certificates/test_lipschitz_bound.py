import copy
import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from orthokit._core.errors import InputError
from orthokit.certificates import lipschitz_bound
from orthokit.init import orthogonal_

EXAMPLE = torch.zeros(1, 4, 4, 4).double()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def max_min(x):
    first, second = x.chunk(2, 1)
    return torch.cat([torch.maximum(first, second), torch.min(second, first)], 1)


def max_min_of_pairs(x):
    pairs = x.unflatten(1, (-1, 2))
    return torch.stack([pairs.amax(2), pairs.min(2).values], 2).flatten(1, 2)


def shift(x):
    out = torch.zeros_like(x)
    out[:, :2, 1:] = x[:, :2, :-1]
    out[:, 2:] = x[:, 2:].roll(1, 3)
    return out


def through_an_alias(x):
    y = x.clone()
    y.data.transpose(1, 2)[:, 1].mul_(3)
    return y


def different_constants(x):
    return torch.cat([x.maximum(torch.tensor(-9.0)), x.minimum(torch.tensor(9.0))], 1)


def batch_norm():
    layer = nn.BatchNorm2d(4).double().eval()
    layer.weight.data.normal_()
    layer.running_var.uniform_(0.1, 2)
    return layer


def convolution():
    mode = random.choice(["zeros", "circular", "reflect"])
    layer = nn.Conv2d(4, 4, 3, padding=1, padding_mode=mode, groups=random.choice([1, 2])).double()
    return orthogonal_(layer, seed=random.randrange(99)) if random.random() < 0.7 else layer


# Each keeps the shape, so they can be joined in any order.
UNARY = [
    *(max_min, max_min_of_pairs, shift, through_an_alias, torch.abs, torch.neg, torch.sin, torch.atan),
    *(F.relu, F.relu6, F.gelu, F.silu, F.mish, F.hardswish, F.hardsigmoid, F.logsigmoid, F.softplus),
    *(F.selu, F.celu, F.softshrink, torch.tanh, torch.sigmoid),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.elu(x, 2.5),
    lambda x: F.leaky_relu(x, -2),
    lambda x: F.prelu(x, torch.tensor([0.1, -3, 1, 2]).double()),
    lambda x: F.relu(x.clone(), inplace=True),
    lambda x: (1 - x) / torch.tensor([0.5, 1, 2, -4]).view(4, 1, 1),
    lambda x: x.sort(1, descending=True).values,
    lambda x: torch.addcmul(torch.ones(4), torch.tensor([0.5, 1, 2, -4]), x, value=-2),
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(-1),
    lambda x: x[:, [0, 0, 0, 2]],
    lambda x: x.permute(0, 3, 1, 2).flip(2).contiguous(),
    lambda x: x - x.mean((2, 3), keepdim=True),
    lambda x: x.sum(1, keepdim=True).expand(-1, 4, -1, -1),
    lambda x: F.max_pool2d(x, 3, 1, 1),
    lambda x: F.max_pool1d(x.flatten(2), 3, 1, 1).view_as(x),
    lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    lambda x: F.interpolate(F.adaptive_max_pool2d(x, 3), size=4),
    lambda x: F.interpolate(F.adaptive_avg_pool2d(x, 3), size=4, mode="bilinear"),
    lambda x: F.pad(x[..., 1:3], (2, 0, 0, 0), "replicate"),
    lambda x: torch.einsum("oc,nchw->nohw", torch.ones(4, 4).double().tril(), x),
    lambda x: torch.ones(4, 4).double().triu() @ x,
]
BINARY = [
    torch.add,
    torch.maximum,
    lambda a, b: torch.sub(a, b, alpha=0.3),
    lambda a, b: a.clone().add_(b),
    lambda a, b: torch.lerp(a, b, 1.3),
    lambda a, b: torch.addcmul(a, b, torch.tensor([0.5, 1, 2, -4])),
    lambda a, b: torch.cat([a[:, :2], b[:, 2:]], 1),
    lambda a, b: torch.cat([a, b], 1)[:, ::2],
    lambda a, b: torch.where(torch.arange(4) > 1, a, b),
]


def random_graph():
    steps = []
    for count in range(1, random.randint(3, 9)):
        sources = count - 1, random.randrange(count)
        if random.random() < 0.35:
            steps.append((random.choice(BINARY), sources))
        else:
            learned = random.choice([convolution, batch_norm, lambda: nn.Linear(4, 4).double()])
            steps.append((learned() if random.random() < 0.35 else random.choice(UNARY), sources[:1]))

    def run(x):
        values = [x]
        for function, sources in steps:
            values.append(function(*(values[index] for index in sources)))
        return values[-1]

    return run


def steepest(function):
    """Return the largest norm of a Jacobian, by central differences, at points of several scales."""
    scales = torch.tensor([0.01, 0.5, 1, 3]).view(4, 1, 1)
    points = scales * torch.randn(4, 1, 64, dtype=torch.float64) + torch.tensor([1.4, 0, 0, 0]).view(4, 1, 1)
    with torch.no_grad():
        ahead, behind = (
            function((points + h * torch.eye(64).double()).view(-1, 4, 4, 4)) for h in (1e-7, -1e-7)
        )
    return torch.linalg.matrix_norm((ahead - behind).reshape(4, 64, -1) / 2e-7, 2).max().item()


@pytest.mark.parametrize("function", UNARY)
def test_no_operation_is_steeper_than_its_bound(function):
    assert lipschitz_bound(Function(function), EXAMPLE) >= steepest(function) * (1 - 1e-6)


def test_no_random_graph_is_steeper_than_its_bound():
    state = random.getstate()
    for seed in range(150):
        random.seed(seed)
        function = random_graph()
        assert lipschitz_bound(Function(function), EXAMPLE) >= steepest(function) * (1 - 1e-6), seed
    random.setstate(state)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (max_min, 1),
        (max_min_of_pairs, 1),
        (lambda x: max_min(shift(x)), 1),
        (lambda x: x.unflatten(1, (2, 2)).sort(2).values, 1),
        (different_constants, math.sqrt(2)),
        (lambda x: torch.cat([2 * x[:, :2].relu(), 3 * x[:, 2:]], 1), 3),
        (lambda x: torch.cat([3 * x, 4 * x.relu()], 1), 5),
        (lambda x: (3 * x, {"other": 4 * x}), 5),
        (lambda x: (y := max_min(5 * x)) + 0.5 * max_min(y.roll(1, 1)), 7.5),
        (through_an_alias, 3),
        (lambda x: F.pixel_unshuffle(x, 2).float(), 1),
        (lambda x: x.mean((2, 3)), 0.25),
        (lambda x: F.max_pool2d(x, 2), 1),
        (lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), 2),
    ],
)
def test_known_constants_are_met(function, expected):
    assert lipschitz_bound(Function(function), EXAMPLE) == pytest.approx(expected, rel=1e-7)


def test_a_long_chain_of_residual_sums_multiplies():
    model = nn.Sequential(*[Function(lambda x: x + 0.01 * x.relu())] * 400)
    assert lipschitz_bound(model, torch.zeros(1, 2).double()) == pytest.approx(1.01**400)


def test_hooks_count_and_the_model_is_left_as_it_was():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm2d(4, eps=1e-12), nn.ReLU(inplace=True))
    model[2].register_forward_hook(lambda _, inputs, output: 7 * output)
    assert lipschitz_bound(model, EXAMPLE.float()) == pytest.approx(7)
    assert model[1].training
    assert model[1].num_batches_tracked == 0


def test_a_model_made_in_inference_mode_is_seen_whole():
    layer = orthogonal_(nn.Conv2d(4, 4, 3), gain=3)
    with torch.inference_mode():
        model = nn.Sequential(copy.deepcopy(layer), nn.Flatten(), nn.Linear(16, 1))
        model[2].weight.fill_(1)
        assert lipschitz_bound(model, EXAMPLE.float()) == pytest.approx(12, rel=1e-5)


def forgiving(x):
    try:
        return x * float(x.max())
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (nn.LayerNorm(4), "layer_norm, in LayerNorm '0.function'"),
        (nn.InstanceNorm2d(4), "batch_norm, .* deviation of its input"),
        (nn.BatchNorm2d(4, track_running_stats=False), "deviation of its input"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "attention"),
        (lambda x: x * x.sigmoid(), "mul, .* product of two activations"),
        (lambda x: x @ x, "product of two activations"),
        (lambda x: 1 / x, "reciprocal"),
        (lambda x: x / x, "div, "),
        (lambda x: x.exp_(), "exp, "),
        (lambda x: x.long().float(), "turns floats into"),
        (lambda x: x.view(torch.int32).float(), "bits"),
        (lambda x: F.conv2d(x, x), "weight or a factor"),
        (lambda x: F.threshold(x, 1, 0), "threshold"),
        (lambda x: x.gather(1, x.sort(1).indices), "indices"),
        (lambda x: x.max(1).indices, "must be floats"),
        (lambda x: F.dropout(x), "random numbers"),
        (lambda x: x - x.mean(0), "mean, .* mixes the samples"),
        (lambda x: x + x.flip(0), "add, .* mixes the samples"),
        (lambda x: x.transpose(0, 3) @ torch.ones(len(x), 2), "mixes the samples"),
        (lambda x: (x + 1) * len(x), "changes with the batch"),
        (lambda x: x if x[0, 0, 0, 0] else -x, "into Python"),
        (lambda x: x * float(x[0].max()), "into Python"),
        (lambda x: x + torch.from_numpy(x.numpy() ** 2), "numpy, .* out of torch"),
        (lambda x: x + torch.tensor(x.tolist()), "tolist"),
        (forgiving, "max, "),
        (lambda x: x * torch.nan, "NaN"),
    ],
)
def test_what_has_no_bound_is_refused_by_name(function, message):
    with pytest.raises(InputError, match=message):
        lipschitz_bound(nn.Sequential(Function(function)), EXAMPLE.float())
