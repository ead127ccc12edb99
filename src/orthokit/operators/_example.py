"""An input that a model accepts, for when the caller gives none."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from orthokit._core.errors import InputError
from orthokit._core.hardware import is_out_of_memory
from orthokit._core.isolation import device_of, seeded
from orthokit.operators._geometry import CONVOLUTIONS

Result = TypeVar("Result")

_USUAL_SIZES = {1: (1024, 128, 16000), 2: (224, 32, 28, 64, 96, 128, 256, 299), 3: (16, 32)}


class NoExample(InputError):
    """The model took none of the inputs that were tried."""


def with_guessed_example(
    model: nn.Module, attempt: Callable[[Tensor], Result], *, smallest_first: bool = False
) -> Result:
    """Return ``attempt(example)`` for the first likely input on which it does not raise."""
    failure = None
    with seeded(0, device_of(model)):
        for example in _likely_examples(model, smallest_first):
            try:
                return attempt(example)
            except Exception as error:  # A model may refuse an input in any way.
                if is_out_of_memory(error):
                    raise
                failure = failure or error
    cause = f" (the first try gave {type(failure).__name__}: {failure})" if failure else ""
    raise NoExample(
        f"Could not guess an input for this {type(model).__name__}{cause}. Pass a batch as example=..."
    ) from failure


def _likely_examples(model: nn.Module, smallest_first: bool) -> Iterator[Tensor]:
    """Yield random inputs in the shapes that the model's settings or layers suggest, best first."""
    modules, like = list(model.modules()), next(model.parameters(), torch.empty(0))
    convolutions = [module for module in modules if isinstance(module, CONVOLUTIONS)]
    vocabularies = [module.num_embeddings for module in modules if isinstance(module, nn.Embedding)]

    def noise(*shape: int) -> Tensor:
        return torch.randn(2, *shape, dtype=like.dtype, device=like.device)

    if getattr(model, "main_input_name", None) == "input_ids":  # A Hugging Face text model.
        yield torch.randint(3, 20, (1, 8), device=like.device)
    # The layer that is declared first may not be the one that runs first.
    stems = [*convolutions[:1], *sorted(convolutions, key=lambda layer: layer.in_channels)[:1]]
    for channels, axes in dict.fromkeys((stem.in_channels, len(stem.kernel_size)) for stem in stems):
        declared, usual = _declared_sizes(model), _USUAL_SIZES[axes]
        for size in (min(usual), *declared, *sorted(usual)[1:]) if smallest_first else (*declared, *usual):
            yield noise(channels, *([size] * axes if isinstance(size, int) else size))
    if vocabularies:  # An id past the end of any table would leave a GPU unusable.
        yield torch.randint(min(vocabularies), (2, 8), device=like.device)
    yield from map(noise, dict.fromkeys(part.in_features for part in modules if isinstance(part, nn.Linear)))


def _declared_sizes(model: nn.Module) -> Iterator[Any]:
    """Yield the image sizes that timm, torchvision and Hugging Face models state."""
    declared = (
        getattr(getattr(model, "patch_embed", None), "img_size", None),
        getattr(model, "image_size", None),
        getattr(getattr(model, "config", None), "image_size", None),
        getattr(model, "pretrained_cfg", {}).get("input_size", ())[1:],
    )
    return filter(None, declared)
