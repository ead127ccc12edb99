import copy
import pickle

import pytest
import timm
import torch
import torchvision
from oracles import dense_error
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import orthokit as ok


def skipped(model, **settings):
    return {
        row.name: row.skipped for row in ok.OrthogonalityPenalty(model, **settings).report() if row.skipped
    }


def taken(model, layers):
    return [row.name for row in ok.OrthogonalityPenalty(model, layers=layers).report() if not row.skipped]


def test_the_default_leaves_out_the_ends_and_depthwise_layers():
    assert skipped(timm.create_model("test_vit")) == {
        "patch_embed.proj": "the stem",
        "head": "an output layer",
    }
    mobile = torchvision.models.mobilenet_v3_small()
    depthwise = {name for name, layer in mobile.named_modules() if getattr(layer, "groups", 1) > 1}
    assert skipped(mobile).keys() == {"features.0.0", "classifier.3", *depthwise}
    assert not skipped(mobile, layers="all")
    googlenet = torchvision.models.googlenet(init_weights=False)
    assert skipped(googlenet).keys() == {"conv1.conv", "aux1.fc2", "aux2.fc2", "fc"}


def test_attention_projections_are_penalised():
    block = nn.TransformerEncoderLayer(8, 2, 16).double()
    rows = {row.name: row.error for row in ok.OrthogonalityPenalty(block).report()}
    packed = block.self_attn.in_proj_weight
    assert rows["self_attn.in_proj"] == pytest.approx(
        (packed.T @ packed - torch.eye(8)).square().sum().item()
    )


def test_layers_are_chosen_by_name_type_module_or_predicate():
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)))
    assert taken(model, "1") == taken(model, "1.*") == taken(model, nn.Linear) == taken(model, model[1])
    assert taken(model, model[1]) == ["1.0", "1.1"]
    assert taken(model, ["1.1", nn.Conv1d]) == ["0", "1.1"]
    assert taken(model, lambda name, layer: len(layer.weight) == 3) == ["1.1"]
    assert taken(nn.DataParallel(model), "0") == ["module.0"]


@pytest.mark.parametrize("layers", ["typo", ["0", "typo"], nn.Conv3d, [], lambda name, layer: False])
def test_a_selection_that_matches_nothing_is_an_error(layers):
    with pytest.raises(ok.InputError, match=r"No layer matches|nothing to penalise"):
        ok.OrthogonalityPenalty(nn.Sequential(nn.Linear(2, 2)), layers=layers)


def test_tied_weights_count_once_and_frozen_ones_never():
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))).double()
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    assert skipped(model, layers="all") == {"1": "shares its weight with 0", "2": "frozen"}
    assert_close(ok.OrthogonalityPenalty(model, 1.0, layers="all")(), dense_error(model[0]))


def test_lazy_layers_ask_for_a_batch():
    for call in (ok.OrthogonalityPenalty, ok.orthogonality_error):
        with pytest.raises(ok.InputError, match="Run a batch"):
            call(nn.LazyConv2d(4, 3))


def test_a_parametrised_layer_is_penalised_through_its_effective_weight():
    layer = parametrizations.weight_norm(nn.Conv1d(3, 4, 3).double())
    layer.parametrizations.weight.original0.data *= 3
    sources = list(layer.parametrizations.parameters())
    ok.OrthogonalityPenalty(layer, 1.0).add_gradients_()
    assert_close([source.grad for source in sources], list(torch.autograd.grad(dense_error(layer), sources)))


class LowRank(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) + inputs @ torch.ones(4, 1) @ torch.ones(1, 4)


def test_layers_that_do_not_use_their_weight_are_skipped_with_the_reason():
    adapter = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("base_layer", "lora_A", "lora_B")})
    pruned = prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5)
    model = nn.Sequential(Conv2dSame(2, 2, 3, 2), StdConv2d(2, 2, 3), pruned, LowRank(4, 4), adapter)
    reasons = skipped(model, layers="all")
    assert reasons.keys() == {"1", "2", "3", "4.base_layer", "4.lora_A", "4.lora_B"}
    assert "forward pass" in reasons["1"]
    assert "hook" in reasons["2"]
    with pytest.raises(ok.InputError, match="forward pass"):
        ok.orthogonality_error(model[1])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_the_penalty_follows_conversions_and_copies(duplicate):
    model = nn.Conv2d(3, 3, 3)
    penalty = ok.OrthogonalityPenalty(model, 1.0)
    before = penalty()
    twin, twin_penalty = duplicate((model, penalty))
    twin.double().weight.data *= 2
    assert_close(twin_penalty(), dense_error(twin))
    assert penalty() == before
    assert not isinstance(penalty, nn.Module)


def test_the_report_prints_errors_and_reasons():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))
    nn.init.zeros_(model[0].weight)
    assert str(ok.OrthogonalityPenalty(model).report()).splitlines() == [
        "layer  weight  error",
        "0      2×2     2",
        "1      3×2     skipped (an output layer)",
    ]
