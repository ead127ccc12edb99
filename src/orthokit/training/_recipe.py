"""How the loop trains: the settings that were given, and the rest derived from the data's size."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from orthokit._core.hardware import has_fast_bfloat16
from orthokit.data import Dataset, PixelFormat, batch_count
from orthokit.heads import DEFAULT_BETA
from orthokit.penalties import DEFAULT_STRENGTHS
from orthokit.training.options import Options

_RATES = {"muon": 0.012, "adam": 0.005, "sgd": 0.2}
_FINE_TUNING_RATES = {"muon": 3e-4, "adam": 1e-4, "sgd": 3e-3}
# With fewer images in a class, the fitted head is hard to beat, and validation is too small to tell.
_FINE_TUNE_FROM = 50
_GPU_EPOCHS = 4  # A GPU affords this many times the epochs, and still takes seconds.


@dataclass(frozen=True)
class Recipe:
    """The options of these names, with nothing left open."""

    optimizer: str
    epochs: int
    batch_size: int
    rate: float
    schedule: str
    momentum: float
    weight_decay: float
    label_smoothing: float
    shift: int
    flip: bool
    cutout: int
    beta: float | None
    strength: float | None
    pretrained: bool
    precision: str


def make_recipe(
    options: Options,
    data: Dataset,
    pixels: PixelFormat,
    device: torch.device,
    *,
    pretrained: bool,
    mirrors: bool,
) -> Recipe:
    """Return the recipe for this data."""
    count, classes = len(data.train), len(data.classes)
    optimizer = options.optimizer if options.optimizer != "auto" else "adam" if pretrained else "muon"
    on_gpu = device.type == "cuda"
    batch_size = options.batch_size or (32 if pretrained else _batch_size(count, on_gpu))
    if options.epochs is not None:
        epochs = options.epochs
    elif pretrained:
        fitted = options.init == "data" and options.head != "osl" and options.penalty == "none"
        epochs = 0 if fitted and count < _FINE_TUNE_FROM * classes else 3
    else:
        epochs = min(60, max(5, round(500 / math.sqrt(count) * max(1, classes / 10) ** 0.25)))
        epochs = min(200, epochs * _GPU_EPOCHS) if on_gpu else epochs
    rate = (_FINE_TUNING_RATES if pretrained else _RATES)[optimizer]
    rate = options.rate or (
        rate * (batch_size / 128) ** 0.25 if optimizer == "muon" and not pretrained else rate
    )
    steps = max(1, epochs * batch_count(count, batch_size))
    # What matters is how far decay alone would shrink a weight over the whole run.
    shrinkage, strongest = (1, 5e-3) if optimizer == "sgd" else (min(12, 2 * math.sqrt(epochs)), 2)
    fast = "bfloat16" if has_fast_bfloat16(device) else "float32"
    derived = Recipe(
        optimizer=optimizer,
        epochs=epochs,
        batch_size=batch_size,
        rate=rate,
        schedule="linear",
        momentum=0.75 if optimizer == "muon" else 0.9,
        weight_decay=0.0 if pretrained else min(shrinkage / (rate * steps), strongest),
        label_smoothing=0.0 if pretrained or options.head == "ocl" else 0.2,
        shift=_shift(pixels, epochs),
        flip=mirrors,
        cutout=0,
        beta={"code": DEFAULT_BETA, "ocl": 0.9}.get(options.head),
        strength=DEFAULT_STRENGTHS.get(options.penalty),
        pretrained=pretrained,
        precision=fast,
    )
    given = {name: getattr(options, name) for name in vars(derived) if name != "pretrained"}
    return dataclasses.replace(
        derived, **{k: value for k, value in given.items() if value not in (None, "auto")}
    )


def _batch_size(count: int, on_gpu: bool) -> int:
    if on_gpu and count >= 4000:
        return 500 if count >= 20_000 else 250
    return 32 if count < 500 else 64 if count < 5000 else 128


def _shift(pixels: PixelFormat, epochs: int) -> int:
    """A short run has no time to overfit. Grey sets are mostly centred, and lose by long shifts."""
    side = min(pixels.height, pixels.width)
    return min(side // (8 if pixels.channels == 3 else 24), round(side * epochs / 128))
