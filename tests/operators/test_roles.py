import copy

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import orthokit as ok
from orthokit.models._networks import NETWORKS, Shape
from orthokit.operators import layer_roles


def ends(model, example=None):
    roles = layer_roles(model, example)
    return {
        name: roles[part] for name, part in model.named_modules() if roles.get(part, "hidden") != "hidden"
    }


class Backwards(nn.Module):
    """Declares its layers in the reverse of the order in which they run."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers[::-1])

    def forward(self, inputs):
        for layer in self.layers[::-1]:
            inputs = layer(inputs)
        return inputs


class NeedsTwo(Backwards):
    def forward(self, first, second):
        return {"out": super().forward(first + second)}


def dense():
    return nn.Linear(5, 8), nn.Linear(8, 7), nn.Linear(7, 3)


@pytest.mark.parametrize("head", ["linear", "code", "osl"])
@pytest.mark.parametrize("name", NETWORKS)
def test_our_networks_begin_with_the_stem_and_end_with_the_head(name, head):
    model = NETWORKS[name](Shape(3, 32, 4, 0.1))
    if head != "linear":
        model[-1] = (ok.CodeHead if head == "code" else ok.OSLHead)(model[-1].in_features, 4)
    last = str(len(model) - 1)
    projection = {f"{last}.projection": "head"} if head == "code" else {}
    assert ends(model) == {"0": "stem", last: "head"} | projection


def test_a_classifier_that_is_declared_first_is_the_head():
    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = Backwards(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 6, 3), pool, nn.Linear(6, 2))
    assert ends(model) == {"layers.0": "head", "layers.3": "stem"}
    assert [row.name for row in ok.OrthogonalityPenalty(model).report() if not row.skipped] == ["layers.2"]
    assert ends(Backwards(*dense())) == {"layers.0": "head", "layers.2": "stem"}
    assert ends(nn.DataParallel(model).cpu()) == {"module.layers.0": "head", "module.layers.3": "stem"}


def test_the_order_of_definition_serves_when_no_input_can_be_guessed():
    model = NeedsTwo(*dense())
    assert ends(model) == {"layers.0": "stem", "layers.2": "head"}
    assert ends(model, (torch.ones(2, 5),) * 2) == {"layers.0": "head", "layers.2": "stem"}


def test_only_the_last_layer_of_a_residual_stream_is_a_head():
    trunk = torchvision.models.resnet18()
    trunk.fc = nn.Identity()
    assert ends(trunk) == {"conv1": "stem", "layer4.1.conv2": "head"}


def test_two_heads_that_are_averaged_are_both_found():
    model = timm.create_model("deit_tiny_distilled_patch16_224", depth=1, img_size=32)
    assert ends(model) == {"patch_embed.proj": "stem", "head": "head", "head_dist": "head"}


def test_a_layer_after_an_embedding_is_no_stem():
    assert ends(nn.Sequential(nn.Embedding(9, 5), *dense())) == {"3": "head"}


def test_no_trace_is_left():
    class Stateful(nn.Sequential):
        def forward(self, inputs):
            self.last_input = inputs
            return super().forward(inputs)

    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    model = Stateful(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout().eval(), normed, nn.Linear(8, 2))
    pending = model(torch.randn(4, 5)).sum()
    del model.last_input
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert ends(model) == {"0": "stem", "4": "head"}
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [part.training for part in model] == [True, True, False, True, True]
    assert not hasattr(model, "last_input")
    assert all(parameter.grad is None for parameter in model.parameters())
    pending.backward()
