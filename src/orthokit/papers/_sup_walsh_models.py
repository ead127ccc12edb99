"""The Sup-Walsh paper's seven models, for grey images of 64×64."""

import itertools

from torch import Tensor, nn

from orthokit._core.errors import InputError

MODELS = ("mlp", "vgg19", "resnet50", "alexnet", "googlenet", "squeezenet", "mit")
_MIT = "nvidia/mit-b0"


class _Colour(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.expand(-1, 3, -1, -1)


def papers_model(name: str, classes: int, *, pretrained: bool = False) -> nn.Module:
    """Build one of them. Only MiT can be ``pretrained``."""
    if name == "mlp":
        hidden = (
            nn.Sequential(nn.Linear(*sizes), nn.ReLU(), nn.Dropout(0.5))
            for sizes in itertools.pairwise((4096, 640, 320, 50))
        )
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(50, classes))
    if name == "mit":
        from transformers import SegformerConfig, SegformerForImageClassification

        if pretrained:
            model = SegformerForImageClassification.from_pretrained(
                _MIT, num_labels=classes, ignore_mismatched_sizes=True, use_safetensors=True
            )
            return nn.Sequential(_Colour(), model)
        return nn.Sequential(
            _Colour(), SegformerForImageClassification(SegformerConfig.from_dict({"num_labels": classes}))
        )
    from torchvision.models import get_model

    plain = {"aux_logits": False, "init_weights": True} if name == "googlenet" else {}
    return nn.Sequential(
        _Colour(), get_model("squeezenet1_1" if name == "squeezenet" else name, num_classes=classes, **plain)
    )


def mit_has_weights() -> bool:
    """Return whether MiT's published weights can be had. Raise if it cannot even be built."""
    try:
        papers_model("mit", 2, pretrained=True)
    except ImportError as error:
        raise InputError("MiT needs an extra: pip install 'orthokit[segformer]'.") from error
    except OSError:
        return False
    return True
