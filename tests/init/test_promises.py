"""What every initialiser must do, whatever its method."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import orthokit as ok
from orthokit.init._sample import draw

WITH_CLASSES = {
    "fit_head": ok.init.fit_head_,
    "from_data": ok.init.from_data_,
    "sup_walsh": functools.partial(ok.init.sup_walsh_, steps=4, projection="pca", rate=1e-2),
}
WITH_DATA = WITH_CLASSES | {
    "from_data_body": functools.partial(ok.init.from_data_, head=False),
    "lsuv": ok.init.lsuv_,
}
ALL = WITH_DATA | {"orthogonal": lambda model, data, **settings: ok.init.orthogonal_(model, **settings)}


def over(methods):
    return pytest.mark.parametrize("initialise", methods.values(), ids=methods)


def network(inplace=False):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(inplace), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace)),
        *(nn.Conv2d(8, 8, 3), nn.ReLU(inplace), nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 10)),
    )


@over(ALL)
def test_the_seed_alone_decides_and_no_trace_is_left(initialise, digits):
    model, twin, other = network(), network(inplace=True).to(memory_format=torch.channels_last), network()
    loader = DataLoader(TensorDataset(*digits), 100, shuffle=True)
    model[8].eval(), twin[8].eval()
    modes, random_state = [module.training for module in model.modules()], torch.get_rng_state()
    assert initialise(model, loader) is model
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [module.training for module in model.modules()] == modes
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model[3].momentum == 0.1
    initialise(twin, loader)
    assert twin[2].weight.is_contiguous(memory_format=torch.channels_last)
    assert_close(twin.eval()(digits[0]), model.eval()(digits[0]), atol=0.02, rtol=0.02)
    assert not torch.allclose(network().eval()(digits[0]), model(digits[0]), atol=0.02)
    if initialise is not ok.init.fit_head_:  # It has all the data here, so nothing is left to chance.
        assert not torch.equal(initialise(other, loader, seed=1)[0].weight, model[0].weight)


@over(ALL)
def test_frozen_layers_are_kept(initialise, digits):
    model = network()
    before = copy.deepcopy(model[:4].requires_grad_(False).state_dict())
    initialise(model, digits)
    assert_close(model[:4].state_dict(), before, rtol=0, atol=0)


@over(WITH_DATA)
@pytest.mark.parametrize("fault", ["empty", "same", "NaN"])
def test_bad_data_is_named_and_changes_nothing(initialise, digits, fault):
    images, labels = digits
    data = {
        "empty": DataLoader(TensorDataset(images[:0], labels[:0])),
        "same": (torch.ones_like(images), labels),
        "NaN": (images / 0, labels),
    }
    model = network()
    with pytest.raises(ok.InputError, match=fault):
        initialise(model, data[fault])
    assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


@over(WITH_CLASSES)
def test_a_missing_class_is_named(initialise, digits):
    images, labels = digits
    with pytest.raises(ok.InputError, match=r"no sample of \[9\]"):
        initialise(network(), (images[labels < 9], labels[labels < 9]))
    with pytest.raises(ok.InputError, match="whole-number"):
        initialise(network(), (images, labels / 3))


def test_an_interruption_undoes_the_work_so_far(digits):
    model, start = network(), network().state_dict()

    def interrupt(*_):
        if not torch.equal(model[0].weight, start["0.weight"]):
            raise KeyboardInterrupt

    model[5].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        ok.init.from_data_(model, digits)
    assert_close(model.state_dict(), start, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["pair", "loader", "generator"])
def test_data_sorted_by_class_gives_a_balanced_sample(digits, form):
    labels, order = digits[1].sort()
    images = digits[0][order]
    loader = DataLoader(TensorDataset(images, labels), 32)
    data = {"pair": (images.numpy(), labels.numpy()), "loader": loader, "generator": iter(loader)}[form]
    sample = draw(data, 100, network(), every_class=True)
    assert sample.labels.bincount().tolist() == [10] * 10
    nearest = torch.cdist(sample.inputs(slice(None)).flatten(1), images.flatten(1)).argmin(1)
    assert torch.equal(labels[nearest], sample.labels)


@over(WITH_DATA)
@pytest.mark.parametrize(("shape", "classes"), [((5,), 200), ((2, 12), 2), ((3, 6, 6), 3), ((1, 5, 5, 5), 4)])
def test_any_input_shape_and_class_count(initialise, shape, classes):
    axes = len(shape) - 1
    first = getattr(nn, f"Conv{axes}d")(shape[0], 8, 3) if axes else nn.Linear(shape[0], 8)
    inputs, labels = torch.randn(400, *shape), torch.arange(400) % classes
    model = nn.Sequential(first, nn.ReLU(), nn.Flatten(), ok.CodeHead(first(inputs)[0].numel(), classes))
    before = model(inputs)
    after = initialise(model, (inputs, labels))(inputs)
    assert after.isfinite().all()
    assert not torch.equal(after, before)


@over(WITH_CLASSES | {"survey": ok.analysis.survey})
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_multi_hot_labels_are_refused_and_one_hot_ones_taken(initialise, digits, dtype):
    images, labels = digits[0][:100], nn.functional.one_hot(digits[1][:100]).to(dtype)
    initialise(network(), (images, labels))
    labels[7, 9] = 1
    with pytest.raises(ok.InputError, match="multi-hot"):
        initialise(network(), (images, labels))


def test_sup_walsh_takes_lr_or_rate(digits):
    weights = [
        ok.init.sup_walsh_(network(), digits, steps=4, projection="pca", **settings)[0].weight
        for settings in ({"lr": 1e-2}, {"rate": 1e-2}, {})
    ]
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])
