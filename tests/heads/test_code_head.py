import copy
import math
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import orthokit as ok


@pytest.mark.parametrize("project", [True, False])
def test_scores_are_negative_mean_squared_distances(project):
    head, features = ok.CodeHead(12, 5, project=project).double(), torch.randn(3, 7, 12).double()
    distances = (head.latent(features)[..., None, :] - head.codes).square().mean(-1)
    assert_close(head(features), -head.sharpness * distances)


def test_the_published_head_has_the_papers_probabilities_and_gradients():
    head = ok.CodeHead(255, 10, family="kasami", project=False, sharpness=255 / 2).double()
    latent, labels = torch.randn(6, 255).double().div(8).requires_grad_(), torch.arange(6)
    ours = ok.CodeLoss(head, beta=0.9)(head(latent), labels)
    errors = (latent - head.codes[labels]).square().mean(1).sqrt()
    papers = 0.1 * cross_entropy(latent @ head.codes.T, labels) + 0.9 * errors.mean()
    assert_close((ours, torch.autograd.grad(ours, latent)), (papers, torch.autograd.grad(papers, latent)))


@pytest.mark.parametrize("classes", [2, 10, 1000, 20_000])
def test_a_fresh_head_starts_near_chance_and_a_perfect_latent_is_confident(classes):
    head = ok.CodeHead(512, classes)
    loss = cross_entropy(head(torch.randn(256, 512).relu() * 2), torch.randint(classes, (256,)))
    assert loss.item() == pytest.approx(math.log(classes), abs=0.1)
    bare = ok.CodeHead(head.length, classes, project=False)
    assert bare(bare.codes[0]).softmax(0)[0] > 0.97


def test_codes_survive_optimisers_conversions_and_reloads():
    head = ok.CodeHead(8, 7, family="simplex", length=9, seed=3)
    codes = head.codes.clone()
    head.requires_grad_(True)
    head(torch.randn(4, 8)).sum().backward()
    torch.optim.AdamW(head.parameters(), weight_decay=0.5).step()
    head.to(torch.bfloat16).half().double().float()
    fresh = ok.CodeHead(8, 7, length=9).bfloat16()
    fresh.load_state_dict(head.state_dict())
    assert torch.equal(head.codes, codes)
    assert torch.equal(fresh.codes, codes)


def test_codes_survive_a_meta_device_build():
    with torch.device("meta"):
        head = ok.CodeHead(8, 7, family="simplex", length=9).bfloat16()
    assert head(torch.empty(2, 8, device="meta")).shape == (2, 7)
    assert torch.equal(head.to_empty(device="cpu").codes, ok.codebook(7, 9, "simplex"))


def test_scores_are_float32_under_autocast_and_in_a_half_model():
    head, features = ok.CodeHead(8, 4), torch.randn(3, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        scores = head(features)
    assert torch.equal(scores, head(features.float()))
    assert head.bfloat16()(features).dtype == torch.float32


@pytest.mark.filterwarnings("ignore")
def test_a_used_model_copies_pickles_compiles_and_exports(tmp_path):
    model, inputs = nn.Sequential(nn.Linear(4, 8), ok.CodeHead(8, 5)).eval(), torch.randn(3, 4)
    scores, criterion, labels = model(inputs), ok.CodeLoss(model), torch.tensor([0, -100, 4])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(inputs), scores)
    step = torch.compile(lambda: criterion(model(inputs), labels), fullgraph=True, backend="aot_eager")
    assert_close(step(), criterion(scores, labels))
    torch.onnx.export(model, (inputs,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": inputs.numpy()})
    np.testing.assert_allclose(exported[0], scores.detach(), atol=1e-5)


@pytest.mark.parametrize(
    "head", [ok.CodeHead(16, 5), ok.CodeHead(16, 5, project=False), ok.OSLHead(16, 5)], ids=str
)
def test_to_linear_keeps_the_probabilities(head):
    model, features = nn.Sequential(head).double(), torch.randn(9, 16).double()
    plain = ok.to_linear(model)
    assert type(plain[0]) is nn.Linear
    assert model[0] is head
    assert_close(plain(features).softmax(1), model(features).softmax(1))


def test_each_osl_class_reads_only_its_own_features():
    read = torch.autograd.functional.jacobian(ok.OSLHead(7, 3), torch.ones(7)) != 0
    assert read.int().tolist() == [[1, 1, 0, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1, 0]]
    with pytest.raises(ok.InputError, match="wider model"):
        ok.OSLHead(3, 7)


def test_an_ensemble_scores_as_one_head_on_the_joined_latents():
    ensemble = ok.CodeEnsemble([nn.Sequential(nn.Linear(6, 2)) for _ in range(3)], 10, length=16)
    heads, inputs = [member[0] for member in ensemble.members], torch.randn(4, 6)
    codes = torch.cat([head.codes for head in heads], 1)
    joined = ok.CodeHead(16, 10, codes=codes, project=False)
    assert torch.equal(codes @ codes.T, 16 * torch.eye(10))
    assert_close(ensemble(inputs), joined(torch.cat([head.latent(inputs) for head in heads], 1)))
    assert_close(ok.to_linear(ensemble)(inputs).softmax(1), ensemble(inputs).softmax(1))
