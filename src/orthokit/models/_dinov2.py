"""The default body for photos: DINOv2-small with registers (Oquab et al. 2023, Darcet et al. 2024).

The layers are plain torch, so that predicting need not import timm, which takes longer than 30 photos do.
Saved models name this network, so it never changes once it is released.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, gelu, interpolate, scaled_dot_product_attention

from orthokit._core.errors import InputError
from orthokit._core.hardware import prefers_onednn

_TIMM_NAME = "vit_small_patch14_reg4_dinov2.lvd142m"
_PATCH, _WIDTH, _HEADS, _DEPTH, _REGISTERS, _EPS = 14, 384, 6, 12, 4, 1e-6
_STAGE_DEPTH = 3


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(_WIDTH, _EPS), nn.LayerNorm(_WIDTH, _EPS)
        self.qkv, self.proj = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.fc1, self.fc2 = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)
        self.scale1, self.scale2 = nn.Parameter(torch.ones(_WIDTH)), nn.Parameter(torch.ones(_WIDTH))

    def forward(self, tokens: Tensor, outputs: int | None = None) -> Tensor:
        """Return the first ``outputs`` tokens, or all of them."""
        heads = _linear(self.qkv, self.norm1(tokens)).unflatten(2, (3, _HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query[:, :, :outputs], key, value).transpose(1, 2).flatten(2)
        tokens = tokens[:, :outputs].addcmul(_linear(self.proj, attended), self.scale1)
        return tokens.addcmul(_linear(self.fc2, gelu(_linear(self.fc1, self.norm2(tokens)))), self.scale2)


def _linear(layer: nn.Linear, tokens: Tensor) -> Tensor:
    """Return ``layer(tokens)``, through oneDNN where that is quicker and nothing is watching the layer."""
    watched = (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.overrides.has_torch_function((tokens,))
        or type(layer) is not nn.Linear
        or layer._forward_hooks
        or layer._forward_pre_hooks
    )
    if watched or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not prefers_onednn(tokens):
        return layer(tokens)
    # A 1×1 convolution is torch's public way there. Dilation keeps it there on one thread.
    image = tokens[None].permute(0, 3, 1, 2)
    return conv2d(image, layer.weight[..., None, None], layer.bias, dilation=2)[0].permute(1, 2, 0)


class DinoV2(nn.Module):
    """A linear classifier on the last ``stages`` of blocks 2, 5, 8 and 11, and on block 12.

    Each stage gives its patches' mean and standard deviation, which tell textures apart. Block 12
    gives its class token, which tells objects apart, and need compute no other.
    """

    def __init__(self, stages: int, size: tuple[int, int], *, pretrained: bool) -> None:
        super().__init__()
        if not 1 <= stages <= _DEPTH // _STAGE_DEPTH:
            raise InputError(f"--stages must be from 1 to {_DEPTH // _STAGE_DEPTH} for DINOv2, not {stages}.")
        self.grid = rows, columns = max(2, round(size[0] / _PATCH)), max(2, round(size[1] / _PATCH))
        self.pooled_blocks = range(_DEPTH - 1, 0, -_STAGE_DEPTH)[:stages]
        self.patch_embed = nn.Conv2d(3, _WIDTH, _PATCH, _PATCH)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, rows * columns, _WIDTH))
        self.prefix_tokens = nn.Parameter(0.02 * torch.randn(1, 1 + _REGISTERS, _WIDTH))
        self.blocks = nn.ModuleList(_Block() for _ in range(_DEPTH))
        self.norm = nn.LayerNorm(_WIDTH, _EPS)
        self.head = nn.Linear((2 * stages + 1) * _WIDTH, 2)
        if pretrained:
            self.load_state_dict(self.state_dict() | _published_weights(self.grid))

    def reset_classifier(self, classes: int) -> "DinoV2":
        """Take a new linear head. Tracing to find the old one would be most of a run's loading time."""
        self.head = nn.Linear(self.head.in_features, classes)
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        stages, class_token = self._normalised_tokens(inputs)
        pools = []
        for patches in stages:
            mean = patches.mean(1, keepdim=True)
            pools += [mean[:, 0], ((patches - mean).square().mean(1) + _EPS**2).sqrt()]
        return self.head(torch.cat([*pools, class_token], 1))

    def _normalised_tokens(self, inputs: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each pooled block's patches, and the last block's class token."""
        size = (_PATCH * self.grid[0], _PATCH * self.grid[1])
        if inputs.shape[2:] != size:
            inputs = interpolate(inputs, size, mode="bilinear")
        patches = self.patch_embed(inputs).flatten(2).transpose(1, 2) + self.pos_embed
        tokens = torch.cat([self.prefix_tokens.expand(inputs.shape[0], -1, -1), patches], 1)
        stages = []
        for number, block in enumerate(self.blocks, 1):
            tokens = block(tokens, 1 if number == _DEPTH else None)
            if number in self.pooled_blocks:
                stages.append(self.norm(tokens)[:, 1 + _REGISTERS :])
        return stages, self.norm(tokens)[:, 0]

    def heat_maps(self, inputs: Tensor, direction: Tensor) -> Tensor:
        """Return ``(images, rows, columns)``: each patch's part of ``features @ direction``, in one pass.

        ``direction`` is ``(images, features)``, such as the head's row for the predicted class less its row
        for the true one. A map sums to the whole product, less the class token's part, which has no place.
        """
        stages, weights = self._normalised_tokens(inputs)[0], direction[:, :, None].split(_WIDTH, 1)
        parts = []
        for patches, of_mean, of_std in zip(stages, weights[::2], weights[1::2], strict=False):
            squares = (patches - patches.mean(1, keepdim=True)).square()
            fractions = squares / (squares.mean(1, keepdim=True) + _EPS**2).sqrt()
            parts.append(patches @ of_mean + fractions @ of_std)
        return torch.stack(parts).sum(0).view(-1, *self.grid) / stages[0].shape[1]


def _published_weights(grid: tuple[int, int]) -> dict[str, Tensor]:
    """Download timm's weights, and return them under our names, with positions resampled as timm does."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    theirs = load_file(hf_hub_download(f"timm/{_TIMM_NAME}", "model.safetensors"))
    positions = theirs["pos_embed"].unflatten(1, (37, 37)).movedim(3, 1)
    positions = interpolate(positions, grid, mode="bicubic", antialias=True)
    theirs["pos_embed"] = positions.flatten(2).transpose(1, 2)
    theirs["prefix_tokens"] = torch.cat([theirs.pop("cls_token"), theirs.pop("reg_token")], 1)
    renamed = {"attn.": "", "mlp.": "", "embed.proj": "embed", "ls1.gamma": "scale1", "ls2.gamma": "scale2"}
    for old, new in renamed.items():
        theirs = {name.replace(old, new): tensor for name, tensor in theirs.items()}
    return theirs
