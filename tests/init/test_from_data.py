import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

import orthokit as ok


def test_the_first_layer_decorrelates_and_pairs_its_filters(digits):
    model = nn.Sequential(nn.Conv2d(1, 12, 3), nn.ReLU(), nn.Flatten(), nn.Linear(432, 10))
    outputs = ok.init.from_data_(model, digits)[0](digits[0]).transpose(0, 1).flatten(1)
    assert_close(outputs[:6], -outputs[6:])
    assert_close(outputs[:6].cov(), torch.eye(6), atol=0.15, rtol=0)


def test_later_convolutions_pass_their_input_on(digits):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6))
    hidden = ok.init.from_data_(model, digits, head=False)[0](digits[0])
    assert_close(model[1](hidden)[:, :4], hidden)
    assert model[1].weight[4:].all()


@pytest.mark.parametrize("groups", [1, 4])
def test_a_strided_layer_still_sees_every_position(digits, groups):
    model = nn.Sequential(
        nn.Conv2d(1, 4, 1), nn.Conv2d(4, 4, 3, 2, 1, groups=groups, bias=False), nn.BatchNorm2d(4)
    )
    ok.init.from_data_(model, digits, head=False)
    hidden = torch.randn(2, 4, 8, 8)
    assert_close(model[1](hidden), 3 * nn.functional.avg_pool2d(hidden, 3, 2, 1))


@pytest.mark.parametrize("initialise", [ok.init.from_data_, ok.init.lsuv_])
def test_every_hidden_layer_of_a_deep_plain_network_has_unit_variance(digits, initialise):
    blocks = [(nn.Linear(64, 64), nn.ReLU(inplace=True)) for _ in range(12)]
    model = nn.Sequential(nn.Flatten(), *(part for block in blocks for part in block), nn.Linear(64, 10))
    images, labels = digits[0][:256] * 255, digits[1][:256]
    initialise(model, (images, labels))
    deviations = torch.stack([model[:end](images).std() for end in range(2, 26, 2)])
    assert_close(deviations, torch.ones(12), atol=0.01, rtol=0)


@pytest.mark.parametrize("wrap", [lambda images: (images, images), lambda images: images, TensorDataset])
def test_a_body_needs_no_labels(digits, wrap):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.ConvTranspose2d(4, 2, 3), nn.Conv2d(2, 1, 1))
    ok.init.from_data_(model, wrap(digits[0]), head=False)
    assert model[:3](digits[0]).std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("head", ["linear", "code"])
@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_real_architectures_classify_before_any_gradient_step(digits, name, head):
    images, labels = nn.functional.interpolate(digits[0][:700], 64, mode="bilinear"), digits[1][:700]
    model = timm.create_model(name, in_chans=1, num_classes=10, **{"img_size": 64} if "vit" in name else {})
    if head == "code":
        ok.attach_code_head(model, 10)
    ok.init.from_data_(model, (images[:500], labels[:500]))
    assert (model.eval()(images[500:]).argmax(1) == labels[500:]).float().mean() > 0.5
