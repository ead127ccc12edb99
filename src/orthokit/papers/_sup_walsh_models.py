"""The Sup-Walsh paper's seven models, for grey images of 64×64, as its authors' code builds them."""

from torch import nn

from orthokit._core.errors import InputError

MODELS = ("mlp", "vgg19", "resnet50", "alexnet", "googlenet", "squeezenet", "mit")
_MIT = "nvidia/mit-b0"


def papers_model(name: str, classes: int, *, pretrained: bool = False) -> nn.Module:
    """Build one of them. Only MiT can be ``pretrained``."""
    if name == "mlp":
        hidden = (
            nn.Sequential(nn.Linear(*sizes), nn.ReLU()) for sizes in ((4096, 640), (640, 320), (320, 50))
        )
        return nn.Sequential(nn.Flatten(), *hidden, nn.Dropout(0.5), nn.Linear(50, classes))
    model = _mit(classes, pretrained) if name == "mit" else _torchvision(name, classes)
    layers = [(path, one) for path, one in model.named_modules() if isinstance(one, nn.Conv2d | nn.Linear)]
    (path, stem), (_, classifier) = layers[0], layers[-1]
    assert isinstance(stem, nn.Conv2d)
    # Both ends get PyTorch's default start. From torchvision's larger stem, on pixels of 0 to 255,
    # SqueezeNet's first steps overshoot and close the ReLU that follows its classifier for good.
    size = 5 if name == "alexnet" else stem.kernel_size[0]
    stride, padding, bias = stem.stride[0], int(stem.padding[0]), stem.bias is not None
    model.set_submodule(path, nn.Conv2d(1, stem.out_channels, size, stride, padding, bias=bias))
    classifier.reset_parameters()
    return model


def mit_has_weights() -> bool:
    """Return whether MiT's published weights can be had. Raise if it cannot even be built."""
    try:
        _mit(2, pretrained=True)
    except ImportError as error:
        raise InputError("MiT needs an extra: pip install 'orthokit[segformer]'.") from error
    except OSError:
        return False
    return True


def _mit(classes: int, pretrained: bool) -> nn.Module:
    from transformers import SegformerConfig, SegformerForImageClassification

    if pretrained:
        return SegformerForImageClassification.from_pretrained(
            _MIT, num_labels=classes, ignore_mismatched_sizes=True, use_safetensors=True
        )
    return SegformerForImageClassification(SegformerConfig.from_dict({"num_labels": classes}))


def _torchvision(name: str, classes: int) -> nn.Module:
    from torchvision.models import get_model

    plain = {"aux_logits": False, "init_weights": True} if name == "googlenet" else {}
    return get_model("squeezenet1_0" if name == "squeezenet" else name, num_classes=classes, **plain)
