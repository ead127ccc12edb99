import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from orthokit._core.errors import InputError
from orthokit.analysis import pgd_attack
from orthokit.certificates import CertifiedModel, certify
from orthokit.constraints import OrthogonalConstraint
from orthokit.heads import CodeHead
from orthokit.init import orthogonal_


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(scope="module")
def trained(digits):
    torch.manual_seed(0)
    sort_pairs = Function(lambda x: x.unflatten(1, (2, -1)).sort(1).values.flatten(1, 2))
    model = nn.Sequential(
        Function(lambda x: (x - 0.3) / 0.4),
        nn.Conv2d(1, 8, 4, 2, 1),
        sort_pairs,
        nn.Flatten(),
        nn.Linear(128, 32),
        sort_pairs,
        nn.Linear(32, 10),
    )
    optimizer = torch.optim.Adam(orthogonal_(model).parameters(), 0.01)
    OrthogonalConstraint(model).attach(optimizer)
    for images, labels in zip(
        digits[0].repeat(3, 1, 1, 1).split(64), digits[1].repeat(3).split(64), strict=True
    ):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


def test_an_attack_fails_inside_each_radius_and_succeeds_outside(trained, digits):
    images = digits[0][:100]
    labels, radii = certify(trained, images, batch_size=64)
    assert (labels == digits[1][:100]).float().mean() > 0.9
    assert radii.median() > 0.2
    assert not pgd_attack(trained, images, labels, radii, steps=20)[1].any()
    found, fooled = pgd_attack(trained, images, labels, 2 * radii, steps=20)
    assert fooled.float().mean() > 0.9
    assert torch.equal(fooled, trained(found).argmax(1) != labels)
    assert ((found - images).flatten(1).norm(dim=1) <= 2.0001 * radii).all()


@pytest.mark.parametrize("ending", [nn.Identity(), nn.LogSoftmax(1), nn.BatchNorm1d(7)], ids=str)
def test_a_linear_models_radius_is_the_distance_to_its_nearest_boundary(ending):
    for parameter in ending.parameters():
        nn.init.normal_(parameter)
    model = nn.Sequential(
        Function(lambda x: 3 * x), nn.Linear(5, 7), Function(lambda x: x / -0.2), ending
    ).eval()
    inputs = torch.rand(50, 5)
    labels, radii = certify(model, inputs)
    rows = torch.autograd.functional.jacobian(model, inputs[:1])[0, :, 0]
    scores = model(inputs).detach()
    distances = (scores.amax(1, keepdim=True) - scores) / torch.cdist(rows[labels], rows)
    exact = distances.scatter(1, labels[:, None], torch.inf).amin(1)
    assert (radii < exact).all()
    assert_close(radii, exact, rtol=1e-4, atol=2e-4)


def test_scores_with_no_linear_head_are_certified_as_features():
    _, radii = certify(Function(lambda x: (2 * x).relu()), torch.tensor([[3.0, 1, 2], [1, 1, 0]]))
    assert_close(radii, torch.tensor([0.5**0.5, 0]))


def test_a_code_head_is_certified_by_the_distance_to_a_bisector():
    head = CodeHead(4, 4, family="hadamard", project=False)
    labels, radii = certify(head, head.codes)
    assert labels.tolist() == [0, 1, 2, 3]
    assert_close(radii, torch.full((4,), 8**0.5 / 2), rtol=1e-4, atol=0)


def test_the_allowance_covers_float32s_error(trained, digits):
    wide = nn.Sequential(nn.Flatten(), nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 10))
    cancelling = nn.Sequential(Function(lambda x: x + 1000 - 1000), trained)
    for model in (trained, wide, cancelling):
        error = model(digits[0]) - copy.deepcopy(model).double()(digits[0].double())
        spread = error.amax(1) - error.amin(1)
        assert spread.any()
        assert (2 * spread < CertifiedModel(model, (1, 8, 8)).allowance(digits[0]) / 4).all()


def test_autocast_changes_nothing_and_settings_are_put_back(trained, digits, request):
    expected = certify(trained, digits[0][:9])
    with torch.autocast("cpu"):
        assert_close(certify(trained, digits[0][:9]), expected, rtol=0, atol=0)
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "none"))
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    seen = set()
    watcher = Function(lambda x: seen.add(torch.backends.mkldnn.matmul.fp32_precision) or x)
    assert_close(certify(nn.Sequential(trained, watcher), digits[0][:9]), expected, rtol=0, atol=0)
    assert seen == {"ieee"}
    assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"


def test_overflow_and_ties_prove_nothing():
    inputs = torch.tensor([[1, 1, 0], [torch.nan, 0, 1], [torch.inf, 0, 0], [9, 0, 0]])
    assert (CertifiedModel(nn.Identity(), (3,))(inputs)[1] > 0).tolist() == [False, False, False, True]


def test_a_radius_does_not_depend_on_the_rest_of_the_batch(trained, digits):
    crowd = torch.cat([digits[0][:1], 1e4 * digits[0][1:5]])
    assert_close(certify(trained, crowd)[1][:1], certify(trained, crowd[:1])[1])


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_a_certificate_cannot_be_parted_from_what_was_traced():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 8)), nn.Dropout(), nn.Linear(8, 2))
    certified, inputs = CertifiedModel(model, (3,)), torch.rand(5, 3)
    expected = certified(inputs)
    model[2].weight.data *= 10
    assert_close(certified.train()(inputs), expected, rtol=0, atol=0)
    with pytest.raises(InputError, match="made from"):
        certified.load_state_dict(certified.state_dict())
    with pytest.raises(InputError, match="shape"):
        certified(inputs[None])
    with pytest.raises(InputError, match="bfloat16"):
        certified.bfloat16()(inputs.bfloat16())


def test_an_export_gives_the_same_radii_at_any_batch_size(trained, digits):
    certified = CertifiedModel(trained, (1, 8, 8))
    program = torch.export.export(certified, (digits[0][:4],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_close(program.module()(digits[0][:9]), certified(digits[0][:9]))


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (nn.Linear(3, 1), torch.zeros(2, 3), "two or more classes"),
        (nn.Linear(3, 2), torch.zeros(2, 3).long(), "tensor of floats"),
        (nn.Linear(3, 2), torch.full((2, 3), torch.nan), "NaN"),
        (Function(lambda x: x.flip(0)), torch.rand(2, 3), "on no other"),
    ],
)
def test_mistakes_are_refused(model, inputs, message):
    with pytest.raises(InputError, match=message):
        certify(model, inputs)
