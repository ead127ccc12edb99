"""Frozen features of the five sets' training photos, computed once in bfloat16 and kept in a folder."""

from functools import cache

import numpy as np
import timm
import torch
from photos import split
from PIL import Image

DINO, PLAIN_DINO = "vit_small_patch14_reg4_dinov2.lvd142m", "vit_small_patch14_dinov2.lvd142m"
RESNET = "resnet50.a1_in1k"
POOLS = ("class", "mean", "std", "max")
split = cache(split)


def normalised(pixels):
    """From ``(N, H, W, 3)`` bytes to the input of any of these models."""
    mean, std = map(torch.tensor, (timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD))
    return ((pixels / 255 - mean) / std).movedim(3, 1)


def read(file, side):
    """Stretch a photo to a square, as ``train`` does."""
    with Image.open(file) as image:
        image.draft(None, (side, side))
        image = image if image.mode == "L" else image.convert("RGB")
        return torch.from_numpy(
            np.array(image.resize((side, side), Image.Resampling.BILINEAR).convert("RGB"))
        )


@cache
def extractor(model, side):
    """Return a function that gives ResNet-50's last two stages, or a ViT's ``(N, blocks, POOLS, width)``."""
    if model == RESNET:
        body = timm.create_model(model, pretrained=True, features_only=True, out_indices=(-2, -1)).eval()
        body.to(memory_format=torch.channels_last)
        return lambda inputs: torch.cat([maps.float().mean((2, 3)) for maps in body(inputs)], 1)
    body = timm.create_model(model, pretrained=True, img_size=side).eval()

    def pooled(inputs):
        blocks = body.forward_intermediates(
            inputs, norm=True, return_prefix_tokens=True, output_fmt="NLC", intermediates_only=True
        )
        pools = []
        for patches, prefix in blocks:
            mean = patches.mean(1)
            std = (patches - mean[:, None]).square().mean(1).sqrt()
            pools.append(torch.stack([prefix[:, 0], mean, std, patches.amax(1)], 1))
        return torch.stack(pools, 1)

    return pooled


@torch.no_grad()
def features(sets, store, name, model, side, *, most, mirrored=False):
    """Return the features and labels of the first ``most`` training photos of each class."""
    classes = split(sets, name)[0].values()
    labels = {str(file.relative_to(sets)): label for label, own in enumerate(classes) for file in own[:most]}
    path = store / f"{name}-{model}-{side}-{'mirrored' if mirrored else 'plain'}.pt"
    known = torch.load(path) if path.exists() else {}
    if missing := [file for file in labels if file not in known]:
        for start in range(0, len(missing), 8):
            batch = missing[start : start + 8]
            inputs = normalised(torch.stack([read(sets / file, side) for file in batch]))
            with torch.autocast("cpu", torch.bfloat16):
                known |= zip(
                    batch, extractor(model, side)(inputs.flip(3) if mirrored else inputs), strict=True
                )
        store.mkdir(parents=True, exist_ok=True)
        torch.save(known, path)
    return torch.stack([known[file] for file in labels]), torch.tensor(list(labels.values()))
