from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, nll_loss, one_hot
from torch.testing import assert_close

import orthokit as ok

CLASSES = 5


@pytest.fixture(scope="module")
def head():
    return ok.CodeHead(8, CLASSES, project=False).double()


def distances(head, latent):
    return (latent[..., None, :] - head.codes).square().mean(-1)


@given(
    beta=st.sampled_from([0.0, 0.3, 1.0]),
    smoothing=st.sampled_from([0.0, 0.2]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    weighted=st.booleans(),
    soft=st.booleans(),
    positions=st.sampled_from([(), (3,)]),
)
def test_both_terms_are_weighted_as_cross_entropy_is(
    head, beta, smoothing, reduction, weighted, soft, positions
):
    latent = torch.randn(6, *positions, 8).double()
    scores, errors = head(latent).movedim(-1, 1), distances(head, latent).sqrt().movedim(-1, 1)
    target = torch.randn_like(scores).softmax(1) if soft else torch.randint(CLASSES, (6, *positions))
    if not soft:
        target[0] = -100
    weight = torch.rand(CLASSES).double() if weighted else None
    settings = {"weight": weight, "label_smoothing": smoothing, "reduction": reduction}
    # Where a class's probability is zero, cross-entropy's slope is minus the weight that torch gives it.
    weights = torch.zeros_like(errors)
    for label in range(CLASSES):
        logits = (-1e4 * one_hot(torch.tensor(label), CLASSES).double()).view(-1, *[1] * len(positions))
        logits = logits.expand_as(errors).clone().requires_grad_()
        weights[:, label] = -torch.autograd.grad(cross_entropy(logits, target, **settings).sum(), logits)[0][
            :, label
        ]
    distance_term = (weights * errors).sum(1) if reduction == "none" else (weights * errors).sum()
    expected = (1 - beta) * cross_entropy(scores, target, **settings) + beta * distance_term
    assert_close(ok.CodeLoss(head, beta, **settings)(scores, target), expected)


def test_the_batch_root_is_one_rmse(head):
    latent, labels = torch.randn(6, 8).double(), torch.arange(6) % CLASSES
    expected = (latent - head.codes[labels]).square().mean().sqrt()
    assert_close(ok.CodeLoss(head, 1.0, root="batch")(head(latent), labels), expected)


def test_adjustment_reaches_cross_entropy_and_leaves_the_distances(head):
    latent, counts = torch.randn(15, 8).double(), torch.tensor([5, 4, 3, 2, 1])
    labels = torch.repeat_interleave(counts)
    criterion = ok.CodeLoss(head, 0.5, class_counts=counts, logit_adjustment=1.0)
    errors = nll_loss(-distances(head, latent).sqrt(), labels, counts.double() ** -1.4)
    expected = (cross_entropy(head(latent) + counts.log(), labels) + errors) / 2
    assert_close(criterion(head(latent), labels), expected, rtol=1e-6, atol=0)


def test_a_lone_sample_cannot_swamp_its_batch(head):
    scores, labels = head(torch.zeros(CLASSES, 8).double()), torch.arange(CLASSES)
    losses = ok.CodeLoss(head, 1.0, class_counts=[10_000, 10_000, 100, 1, 0], reduction="none")(
        scores, labels
    )
    assert (losses / losses[0]).tolist() == pytest.approx([1, 1, *[100**1.4] * 3])


@pytest.mark.parametrize("root", ["sample", "batch"])
def test_ignored_targets_are_no_class_and_a_batch_of_them_costs_nothing(root):
    head, features = ok.CodeHead(8, 200), torch.randn(3, 8)
    criterion = ok.CodeLoss(head, root=root)
    some = criterion(head(features), torch.tensor([-100, 7, -100]))
    assert_close(some, criterion(head(features[1]), torch.tensor(7)))
    none = criterion(head(features), torch.full((3,), -100))
    assert none == 0
    assert not torch.autograd.grad(none, head.projection.weight)[0].any()


@pytest.mark.parametrize("root", ["sample", "batch"])
def test_the_gradient_is_finite_on_the_code(head, root):
    latent = head.codes.clone().requires_grad_()
    ok.CodeLoss(head, 1.0, root=root)(head(latent), torch.arange(CLASSES)).backward()
    assert latent.grad.abs().max() < 1


def test_auxiliary_outputs_and_logits_attributes_are_taken(head):
    main, side = head(torch.randn(2, 4, 8).double())
    criterion, labels = ok.CodeLoss(head, auxiliary_weight=0.4), torch.arange(4)
    assert_close(
        criterion((main, None, side), labels), criterion(main, labels) + 0.4 * criterion(side, labels)
    )
    assert criterion(SimpleNamespace(logits=main), labels) == criterion(main, labels)


@pytest.mark.parametrize(
    "change", [lambda s: s.log_softmax(1), lambda s: s.softmax(1), torch.relu, lambda s: s + 50]
)
def test_scores_that_are_not_distances_are_refused(head, change):
    scores = head(torch.randn(4, 8).double().requires_grad_())
    with pytest.raises(ok.InputError, match="not a code head's"):
        ok.CodeLoss(head)(change(scores), torch.arange(4))


def test_the_loss_does_not_hold_the_model():
    assert not ok.CodeLoss(ok.CodeHead(4, 3)).state_dict()
    with pytest.raises(ok.InputError, match="attach_code_head"):
        ok.CodeLoss(torch.nn.Linear(4, 3))


@pytest.mark.parametrize("soft", [False, True])
def test_accumulated_parts_add_up_to_the_whole_batch(soft):
    head = ok.CodeHead(8, 3)
    scores, criterion = head(torch.randn(10, 8)), ok.CodeLoss(head)
    target = torch.rand(10, 3).softmax(1) if soft else torch.tensor([0, 1, -100, 2, 0, 1, 1, -100, -100, 2])
    items = (target != -100).sum()
    parts = [criterion(*part, items) for part in zip(scores.split(4), target.split(4), strict=True)]
    assert_close(sum(parts), criterion(scores, target))


def test_with_adjustment_smoothing_follows_the_counts(head):
    latent, counts = torch.randn(15, 8).double(), torch.tensor([5, 4, 3, 2, 1])
    labels = torch.repeat_interleave(counts)
    criterion = ok.CodeLoss(head, 0, label_smoothing=0.2, class_counts=counts, logit_adjustment=1.0)
    targets = 0.8 * torch.eye(5).double()[labels] + 0.2 * counts / 15
    assert_close(
        criterion(head(latent), labels),
        cross_entropy(head(latent) + counts.log(), targets),
        rtol=1e-6,
        atol=0,
    )
