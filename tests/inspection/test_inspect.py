import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import orthokit as ok
from orthokit.cli import main


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(2, 6, 3, 2), nn.BatchNorm1d(6), nn.Dropout(), nn.ConvTranspose1d(6, 4, 2, 2)
        )
        self.unused, self.head = nn.Conv1d(1, 1, 1), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.head(self.body(inputs).mean(2))


def test_each_layer_is_measured_at_its_own_input_and_the_model_is_untouched():
    model = Signals()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    first, second, unused, head = (found := ok.inspect(model, torch.ones(1, 2, 21))).layers
    assert (first.input_size, second.input_size, unused.skipped) == ((21,), (10,), "it did not run")
    matrix = torch.autograd.functional.jacobian(model.body[0], torch.ones(2, 21)).reshape(60, 42)
    assert first.norm == pytest.approx(torch.linalg.matrix_norm(matrix, 2).item(), 1e-3)
    values = torch.linalg.svdvals(model.head.weight.detach())
    assert head.condition == pytest.approx(torch.linalg.cond(model.head.weight).item(), 1e-4)
    assert head.stable_rank == pytest.approx((values.square().mean() / values[0] ** 2).item(), 1e-4)
    assert "body.3" in repr(found)
    assert "<td>body.3</td>" in found._repr_html_()
    torch.testing.assert_close(model.state_dict(), before)
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)


def test_zeros_that_the_shape_forces_are_left_out_of_the_condition_number():
    shortcut = ok.init.orthogonal_(nn.Conv2d(4, 8, 1, 2))
    assert ok.singular_values(shortcut, 4)[-1] == 0
    assert ok.inspect(shortcut, 4).layers[0].condition == pytest.approx(1)


def test_two_models_side_by_side_with_a_loader(tmp_path):
    loader = DataLoader(TensorDataset(torch.randn(30, 2, 21), torch.arange(30) % 3), 8)
    found = ok.inspect(
        Signals(), data=loader, against=ok.attach_code_head(Signals(), 3, torch.ones(1, 2, 21))
    )
    assert (found.survey.codes, len(found.against.survey.codes)) == (None, 3)
    assert found.save(tmp_path / "page.html").read_text().count("Decision margins</h2>") == 2
    with pytest.raises(ok.InputError, match="--overwrite"):
        found.save(tmp_path / "page.html")


def test_changed_labels_are_the_top_suspects(tmp_path, digits):
    images, labels = digits[0].numpy(), digits[1].numpy().copy()
    labels[::10] = (labels[::10] + np.random.default_rng(0).integers(1, 10, 180)) % 10
    options = {"head": "code", "width": 0.125, "epochs": 3, "report": False, "progress": False}
    run = ok.train((images, labels), out=tmp_path, **options)
    suspects = ok.inspect(run, data=(images, labels)).suspects(100)
    assert np.mean([origin % 10 == 0 for origin, _, _ in suspects]) > 0.9


def test_the_command_takes_a_name_or_a_function_in_a_file(tmp_path, capsys):
    (tmp_path / "net.py").write_text(
        "from torch import nn\ndef make(): return nn.Sequential(nn.Conv1d(2, 5, 3))"
    )
    main(["inspect", f"{tmp_path}/net.py:make", "--size", "17"])
    assert "5×2×3   17" in capsys.readouterr().out
    main(["inspect", "test_resnet", "--no-pretrained", "--size", "32"])
    assert "layer4.0.conv1" in capsys.readouterr().out
