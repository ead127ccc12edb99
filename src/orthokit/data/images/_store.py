"""Where decoded images are kept: in memory if they are few, and otherwise in a file mapped into it."""

import math
import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orthokit.data.images._cache import advice_if_unwritable, cache_folder, cached, file_state
from orthokit.data.images._decode import Failure
from orthokit.data.images._format import Images, PixelFormat
from orthokit.data.images._hashes import array_keys, fingerprints
from orthokit.data.images._pixels import Chunk, pixel_chunks, shared_tensor

# Below this many bytes, of files and of pixels, decoding again is quick and leaves no copy behind.
_CACHE_FROM = 2**28


class Stored(NamedTuple):
    """Decoded images. The input's image ``read[i]`` is ``pixels[rows[i]]``."""

    pixels: Tensor
    rows: Tensor
    read: list[int]
    fingerprints: Tensor
    keys: Tensor
    failures: list[Failure]


def store(images: Images, form: PixelFormat, *, progress: bool) -> Stored:
    """Decode the images. Many files go to a cache."""
    if isinstance(images, list):
        states = [file_state(path) for path in images]
        if max(len(images) * math.prod(form.shape), sum(state[0] for state in states)) >= _CACHE_FROM:
            with advice_if_unwritable():
                pixels, rows, entries, failures = cached(images, states, form, progress)
            read = np.flatnonzero(rows >= 0)
            prints, keys = (torch.tensor(entries[name][rows[read]]) for name in ("fingerprint", "key"))
            return Stored(
                shared_tensor(pixels), torch.tensor(rows[read]), read.tolist(), prints, keys, failures
            )
    elif (
        form.white
        and images.dtype == np.uint8
        and images.shape[1:] == form.shape
        and images.flags.c_contiguous
    ):
        whole, keys = shared_tensor(images), torch.tensor(array_keys(images))
        return Stored(whole, torch.arange(len(whole)), list(range(len(whole))), fingerprints(whole), keys, [])
    return gathered(pixel_chunks(images, form, check_first=False))


def gathered(chunks: Iterable[Chunk]) -> Stored:
    """Join the chunks."""
    read: list[int] = []
    keys: list[int] = []
    failures: list[Failure] = []

    def blocks() -> Iterable[NDArray[Any]]:
        for chunk in chunks:
            read.extend(chunk.rows)
            keys.extend(chunk.keys)
            failures.extend(chunk.failures)
            yield chunk.pixels.numpy()

    pixels = shared_tensor(spool(blocks()))
    return Stored(
        pixels, torch.arange(len(read)), read, fingerprints(pixels), torch.tensor(keys).long(), failures
    )


def spool(blocks: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """Join arrays of one type, in a nameless file if they are large."""
    held: list[NDArray[Any]] = []
    blocks, size = iter(blocks), 0
    for block in blocks:
        held.append(block)
        if (size := size + block.nbytes) >= _CACHE_FROM:
            break
    else:
        return np.concatenate(held)
    with advice_if_unwritable(), tempfile.TemporaryFile(dir=cache_folder()) as file:
        for part in (held, blocks):
            file.writelines(np.ascontiguousarray(block).data for block in part)
        file.flush()
        return np.memmap(file, block.dtype, "r").reshape(-1, *block.shape[1:])
