"""Every function that takes a layer or a model names what is wrong with it."""

import math

import pytest
import torch
from torch import nn

import orthokit as ok
from orthokit import analysis, init

X = torch.rand(12, 2, 6, 6, generator=torch.Generator().manual_seed(0))
DATA = X, torch.arange(12) % 3
CALLS = {
    "orthogonality_error": lambda model: ok.orthogonality_error(model[1]),
    "singular_values": lambda model: ok.singular_values(model[1], 4),
    "operator_norm": lambda model: ok.operator_norm(model[1], 4),
    "dense_matrix": lambda model: ok.dense_matrix(model[1], 4),
    "filter_similarity": lambda model: analysis.filter_similarity(model[1]),
    "penalty": lambda model: ok.OrthogonalityPenalty(model)(),
    "add_gradients": lambda model: ok.OrthogonalityPenalty(model).add_gradients_(),
    "report": lambda model: ok.OrthogonalityPenalty(model).report(),
    "attach_code_head": lambda model: ok.attach_code_head(model, 3),
    "attach_osl_head": lambda model: ok.attach_osl_head(model, 3),
    "ensemble": lambda model: ok.CodeEnsemble([model], 3),
    "from_data": lambda model: init.from_data_(model, DATA),
    "fit_head": lambda model: init.fit_head_(model, DATA),
    "lsuv": lambda model: init.lsuv_(model, DATA),
    "sup_walsh": lambda model: init.sup_walsh_(model, DATA, steps=1, projection="pca"),
    "survey": lambda model: analysis.survey(model, DATA),
    "simba": lambda model: analysis.simba(model, *DATA, queries=2),
    "dissect": lambda model: analysis.dissect(model, "1", (X, X > 0.5)),
    "channel_correlations": lambda model: analysis.channel_correlations(model, "1", X),
}
# These three have a use for NaN weights: they overwrite them, report them, or do not read them.
TAKE_NAN = {
    "orthogonal": init.orthogonal_,
    "summarise_layers": lambda model: analysis.summarise_layers(model, glance=True),
    "layer_inputs": analysis.layer_inputs,
}


def network(width=4):
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, width, 3), *pool, nn.Linear(width, 3))


def with_nan():
    model = network()
    model[1].weight.data[0, 0] = math.nan
    return model


def failing(error):
    def fail(*_):
        raise error

    model = network()
    model[1].register_forward_hook(fail)
    return model


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("name", CALLS | TAKE_NAN)
def test_meta_empty_and_nan_weights_are_named(name):
    call = (CALLS | TAKE_NAN)[name]
    call(network())
    with pytest.raises(ok.InputError, match="meta device"):
        call(network().to("meta"))
    with pytest.raises(ok.InputError, match="empty"):
        call(network(0))
    if name in CALLS:
        with pytest.raises(ok.InputError, match="NaN"):
            call(with_nan())


def test_nan_weights_can_be_overwritten_or_reported():
    assert ok.orthogonality_error(init.orthogonal_(with_nan())[1]) < 1e-9
    assert "NaN" in analysis.summarise_layers(with_nan(), X)[1].skipped


def test_a_penalty_built_on_the_meta_device_follows_the_model():
    model = network().to("meta")
    penalty = ok.OrthogonalityPenalty(model, 1.0)
    model.to_empty(device="cpu").load_state_dict(network().state_dict())
    assert penalty() == ok.orthogonality_error(model[1])


@pytest.mark.parametrize(
    "call",
    [
        lambda: ok.CodeHead(0, 3),
        lambda: ok.OSLHead(4, 0),
        lambda: analysis.frechet_distance(torch.ones(3, 2) * math.nan, torch.ones(3, 2)),
        lambda: analysis.class_separation(X * math.nan, DATA[1]),
        lambda: analysis.retrieval(X * math.nan, DATA[1]),
    ],
)
def test_empty_heads_and_nan_features_are_refused(call):
    with pytest.raises(ok.InputError, match=r"at least one|finite|NaN"):
        call()


@pytest.mark.parametrize("name", ["attach_code_head", "summarise_layers", "penalty", "from_data", "survey"])
def test_running_out_of_memory_is_reported_as_that(name):
    with pytest.raises(torch.OutOfMemoryError):
        (CALLS | TAKE_NAN)[name](failing(torch.OutOfMemoryError("CUDA out of memory")))


@pytest.mark.parametrize("name", ["attach_code_head", "summarise_layers"])
def test_a_failed_guess_quotes_the_models_own_error(name):
    with pytest.raises(ok.InputError, match="no kernel image"):
        (CALLS | TAKE_NAN)[name](failing(RuntimeError("no kernel image is available")))
