import copy

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.testing import assert_close

import orthokit as ok
from orthokit.heads import scores_of


def heads_of(model):
    return [module for module in model.modules() if isinstance(module, ok.CodeHead)]


def check_swap(model, inputs, heads=1):
    """The output is the heads' mean, the loss reaches the first layer, and the plain copy agrees."""
    assert ok.attach_code_head(model, 7) is model
    assert len(heads_of(model)) == heads
    outputs = []
    for head in heads_of(model):
        head.register_forward_hook(lambda _, __, output: outputs.append(output))
    scores = scores_of(model.eval()(inputs))[0]
    assert scores.shape == (2, 7)
    assert_close(scores, torch.stack(outputs).mean(0))
    assert_close(scores_of(ok.to_linear(model)(inputs))[0].softmax(1), scores.softmax(1))
    ok.CodeLoss(model)(model.train()(inputs), torch.tensor([0, 6])).backward()
    assert all(head.projection.weight.grad.any() for head in heads_of(model))
    assert next(model.parameters()).grad.any()


@pytest.mark.parametrize(
    ("name", "settings", "heads"),
    [("squeezenet1_1", {}, 1), ("googlenet", {"init_weights": False}, 3), ("efficientnet_b0", {}, 1)],
)
def test_torchvision_models(name, settings, heads):
    check_swap(torchvision.models.get_model(name, **settings), torch.randn(2, 3, 64, 64), heads)


def test_the_guessed_input_is_large_enough_for_auxiliary_heads():
    assert len(heads_of(ok.attach_code_head(torchvision.models.inception_v3(init_weights=False), 7))) == 2


@pytest.mark.parametrize(
    ("name", "settings", "heads"),
    [
        ("mobilenetv3_small_050", {}, 1),
        ("deit_tiny_distilled_patch16_224", {"depth": 1, "img_size": 32}, 2),
        ("dla46_c", {}, 1),
        ("test_resnet", {"num_classes": 0}, 1),
    ],
)
def test_timm_models(name, settings, heads):
    model = timm.create_model(name, **settings)
    check_swap(model, torch.randn(2, 3, 32, 32), heads)
    assert model.num_classes == 7


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.mark.parametrize("family", ["Bert", "Roberta", "ViT"])
def test_hugging_face_models(family):
    text = family != "ViT"
    config = getattr(transformers, f"{family}Config")(
        **SMALL, **{"vocab_size": 50} if text else {"image_size": 32}
    )
    model = getattr(transformers, f"{family}For{'Sequence' if text else 'Image'}Classification")(config)
    inputs, labels = torch.randint(3, 50, (2, 6)) if text else torch.randn(2, 3, 32, 32), torch.tensor([0, 6])
    check_swap(model, inputs)
    with pytest.raises(ok.InputError, match="compute_loss_func"):
        model(inputs, labels=labels)
    assert model.config.num_labels == 7
    assert ok.to_linear(model)(inputs, labels=labels).loss > 0


def test_a_decoder_that_picks_its_last_token():
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50, pad_token_id=0)
    model = ok.attach_code_head(transformers.GPT2ForSequenceClassification(config), 7)
    assert model(torch.randint(3, 50, (2, 6))).logits.shape == (2, 7)
    assert heads_of(model) == [model.score]


class Handwritten(nn.Module):
    def __init__(self, finish=lambda scores: scores):
        super().__init__()
        self.out = nn.Linear(8, 8)  # Defined first, and as wide as a hidden layer.
        self.conv, self.norm, self.hidden = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Linear(2 * 26 * 26, 8)
        self.unused, self.finish = nn.Linear(8, 8), finish

    def forward(self, images):
        return self.finish(self.out(self.hidden(self.norm(self.conv(images)).flatten(1)).relu()))


def test_the_classifier_is_found_by_running_the_model_which_leaves_no_trace():
    model = Handwritten()
    model.norm.eval()
    state = copy.deepcopy(model.norm.state_dict())
    ok.attach_code_head(model, 7)
    assert heads_of(model) == [model.out]
    assert_close(model.norm.state_dict(), state)
    assert [model.training, model.norm.training, model.out.training] == [True, False, True]
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("finish", [lambda s: s.log_softmax(1), lambda s: s / 2, lambda s: s + s, torch.relu])
def test_a_model_that_changes_its_scores_is_refused_and_left_alone(finish):
    model = Handwritten(finish)
    before = list(model.modules())
    with pytest.raises(ok.InputError, match="changes its classifier's output"):
        ok.attach_code_head(model, 7)
    assert list(model.modules()) == before


def test_a_shared_activation_is_not_removed():
    activation = nn.ReLU()
    with pytest.raises(ok.InputError, match="changes its classifier's output"):
        ok.attach_code_head(nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, 2), activation), 7)


def test_a_layer_can_be_named_and_a_head_replaced_again():
    model = nn.Sequential(nn.Linear(3, 9), nn.ReLU(), nn.Identity()).double()
    assert ok.attach_code_head(model, 7, layer="2")[2].in_features == 9
    assert ok.attach_code_head(model, 4)(torch.randn(2, 3).double()).shape == (2, 4)
    with pytest.raises(ok.InputError, match="no layer 'fc'"):
        ok.attach_code_head(model, 7, layer="fc")


def test_an_unusual_input_needs_an_example():
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Flatten(), nn.Linear(3 * 15, 2))
    with pytest.raises(ok.InputError, match="example="):
        ok.attach_code_head(model, 7)
    assert ok.attach_code_head(model, 7, torch.randn(1, 2, 17))[2].in_features == 45


def test_a_single_squeezed_logit_becomes_two_classes():
    model = Handwritten(lambda scores: scores.squeeze(-1))
    model.out = nn.Linear(8, 1)
    assert ok.attach_code_head(model, 2)(torch.randn(3, 1, 28, 28)).shape == (3, 2)


def test_a_compiled_model_in_inference_mode_is_still_seen():
    network = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))
    model, inputs = torch.compile(network, backend="eager"), 9 * torch.randn(64, 3)
    model(inputs)
    with torch.inference_mode():
        ok.init.from_data_(ok.attach_code_head(model, 3), (inputs, torch.arange(64) % 3))
    model(inputs).sum().backward()
    assert network[2].projection.weight.grad.any()
    assert network[0](inputs).std().item() == pytest.approx(1, abs=0.01)


def test_a_trainer_takes_the_same_step_however_it_accumulates(tmp_path):
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**SMALL, **no_dropout, vocab_size=50)
    start = ok.attach_code_head(transformers.BertForSequenceClassification(config), 3)
    data = [{"input_ids": torch.randint(3, 50, (6,)), "labels": index % 3} for index in range(32)]
    expected = copy.deepcopy(start)
    batch = torch.utils.data.default_collate(data)
    ok.CodeLoss(expected)(expected(batch["input_ids"]), batch["labels"]).backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()
    for size, steps in ((32, 1), (4, 8)):
        model = copy.deepcopy(start)
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=steps,
            max_steps=1,
            optim="sgd",
            learning_rate=0.5,
            max_grad_norm=0,
            use_cpu=True,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        transformers.Trainer(
            model, arguments, train_dataset=data, compute_loss_func=ok.CodeLoss(model)
        ).train()
        assert_close(model.state_dict(), expected.state_dict())
