import errno
import subprocess
import sys
from unittest import mock

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.testing import assert_close
from torchvision import models

from orthokit._core.errors import InputError
from orthokit.models import zoo_entry, zoo_model

TIMMS_DINO = "vit_small_patch14_reg4_dinov2.lvd142m"


@pytest.mark.parametrize(
    ("old", "current"),
    [("xception", "legacy_xception"), ("ssl_resnet18", "resnet18.fb_ssl_yfcc100m_ft_in1k")],
)
def test_an_old_name_gets_the_published_weights(old, current):
    published = timm.get_pretrained_cfg(current)
    entry = zoo_entry(old)
    assert (entry.has_weights, entry.side, entry.mean) == (True, published.input_size[-1], published.mean)
    with mock.patch("timm.models._builder.load_pretrained") as load, torch.device("meta"):
        zoo_model(old, pretrained=True)
    loaded = load.call_args.kwargs["pretrained_cfg"]
    assert (loaded["architecture"], loaded["tag"]) == (published.architecture, published.tag)


def test_a_model_without_weights_is_refused_unless_trained_from_scratch():
    assert zoo_entry("efficientnet_b7").has_weights is False
    with pytest.raises(InputError, match=r"no published weights.*--no-pretrained.*tf_efficientnet_b7"):
        zoo_model("efficientnet_b7", pretrained=True)
    with torch.device("meta"):
        assert zoo_model("efficientnet_b7", pretrained=False).num_features == 2560


@pytest.mark.parametrize(
    ("name", "side", "mean"),
    [("efficientnet_v2_l", 480, 0.5), ("vit_h_14", 518, 0.485), ("swin_v2_t", 256, 0.485)],
)
def test_torchvisions_weights_get_their_own_size_and_mean(name, side, mean):
    entry = zoo_entry(name)
    assert (entry.side, entry.mean[0]) == (side, mean)


@pytest.mark.parametrize(("size", "side"), [(None, 518), ((224, 224), 224)])
def test_a_torchvision_transformer_is_rebuilt_at_the_size_that_it_was_saved_at(size, side):
    with torch.device("meta"):
        model = zoo_model("vit_h_14", pretrained=False, size=size)
    assert model.encoder.pos_embedding.shape[1] == (side // 14) ** 2 + 1


@pytest.mark.parametrize(
    ("name", "stages", "owner", "function"),
    [
        ("resnet18", 1, timm, "create_model"),
        ("resnet18", 2, timm, "create_model"),
        ("googlenet", 1, models, "get_model"),
    ],
)
def test_only_a_failed_download_is_called_one(name, stages, owner, function):
    for error in RuntimeError("can't allocate memory"), MemoryError(), OSError(errno.ENOMEM, "No memory"):
        with mock.patch.object(owner, function, side_effect=error), pytest.raises(type(error)) as raised:
            zoo_model(name, stages, pretrained=True)
        assert raised.value is error
    with (
        mock.patch.object(owner, function, side_effect=OSError(errno.ENOSPC, "No space left")),
        pytest.raises(InputError, match=r"Could not download.*No space left"),
    ):
        zoo_model(name, stages, pretrained=True)


def test_a_model_is_built_once():
    with mock.patch.object(timm, "create_model", wraps=timm.create_model) as create:
        model = zoo_model("test_resnet", 2, pretrained=False)
    assert create.call_count == 1
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 2)


@pytest.mark.parametrize(("name", "stages"), [("test_resnet", 9), ("googlenet", 2), ("dinov2-small", 5)])
def test_more_stages_than_a_model_has_are_refused(name, stages):
    with pytest.raises(InputError, match="--stages"):
        zoo_model(name, stages, pretrained=False)


@pytest.fixture(scope="module")
def dino_and_timms(tmp_path_factory):
    """Our body and timm's, each loaded from one file of random weights in the published form."""
    torch.manual_seed(0)
    weights = timm.create_model(TIMMS_DINO, init_values=0.5).state_dict()
    weights = {name: w + 0.1 * torch.randn_like(w) if w.ndim == 1 else w for name, w in weights.items()}
    save_file(weights, file := tmp_path_factory.mktemp("weights") / "model.safetensors")
    with mock.patch.object(huggingface_hub, "hf_hub_download", return_value=file) as download:
        ours = zoo_model("dinov2-small", 3, pretrained=True, size=(42, 56))
    assert download.call_args.args[0] == timm.get_pretrained_cfg(TIMMS_DINO).hf_hub_id
    overlay = {"file": str(file)}
    theirs = timm.create_model(TIMMS_DINO, pretrained=True, img_size=(42, 56), pretrained_cfg_overlay=overlay)
    return ours.eval().requires_grad_(False), theirs.eval().requires_grad_(False)


@pytest.mark.parametrize("gradients", [False, True])
def test_dinov2_pools_what_timms_blocks_give(dino_and_timms, gradients):
    ours, theirs = dino_and_timms
    inputs = torch.randn(4, 3, 42, 56)
    *blocks, (_, prefix) = theirs.forward_intermediates(
        inputs,
        [4, 7, 10, 11],
        return_prefix_tokens=True,
        norm=True,
        output_fmt="NLC",
        intermediates_only=True,
    )
    pools = [pool for block, _ in blocks for pool in (block.mean(1), block.std(1, correction=0))]
    with torch.set_grad_enabled(gradients):
        assert_close(ours(inputs), ours.head(torch.cat([*pools, prefix[:, 0]], 1)), atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_quick_products_do_not_bypass_a_hook(dino_and_timms):
    ours, hook = dino_and_timms[0], mock.Mock(return_value=None)
    with ours.blocks[0].fc1.register_forward_hook(hook), ours.blocks[0].qkv.register_forward_pre_hook(hook):
        ours(torch.randn(4, 3, 42, 56))
    assert hook.call_count == 2


def test_a_heat_map_adds_up_to_the_score(dino_and_timms):
    ours, inputs = dino_and_timms[0], torch.randn(2, 3, 42, 56)
    with mock.patch.object(ours.head, "forward", lambda features: features):
        features = ours(inputs)
    direction = torch.randn_like(features)
    maps = ours.heat_maps(inputs, direction)
    direction[:, -384:] = 0
    assert maps.shape == (2, 3, 4)
    assert_close(maps.sum((1, 2)), (features * direction).sum(1), atol=1e-3, rtol=0)


def test_dinov2_is_rebuilt_at_any_size_without_timm():
    program = (
        "import sys, torch; from orthokit.models import zoo_model;"
        "model = zoo_model('dinov2-small', 3, pretrained=False, size=(32, 45));"
        "print(tuple(model(torch.zeros(1, 3, 32, 45)).shape), {'timm', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "(1, 2) set()"
