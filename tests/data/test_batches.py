import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from orthokit.data import Normaliser, augment, shuffled_batches


def test_each_image_gets_its_own_shift_and_flip():
    pixels = torch.randint(256, (3, 5, 6, 3), dtype=torch.uint8)
    padded = np.pad(pixels[1], ((1, 1), (1, 1), (0, 0)), "edge")
    crops = [padded[y : y + 5, x : x + 6] for y in range(3) for x in range(3)]
    for flip, expected in ((False, crops), (True, crops + [crop[:, ::-1] for crop in crops])):
        batch = augment(pixels, torch.ones(400, dtype=torch.long), 1, flip)
        assert {image.numpy().tobytes() for image in batch} == {crop.tobytes() for crop in expected}


@given(count=st.integers(2, 300), size=st.integers(2, 64))
def test_an_epoch_has_every_image_once_and_no_batch_of_one(count, size):
    batches = shuffled_batches(count, size, torch.device("cpu"))
    assert torch.cat(batches).sort().values.tolist() == list(range(count))
    assert all(2 <= len(batch) <= max(size, 3) for batch in batches)


def test_inputs_are_standardised_and_channels_last():
    inputs = Normaliser([0.2, 0.4, 1.0], [0.5, 0.1, 1.0], (4, 4))(
        torch.full((2, 2, 2, 3), 102, dtype=torch.uint8)
    )
    assert inputs.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(inputs, torch.tensor([0.4, 0, -0.6]).view(3, 1, 1).expand(2, 3, 4, 4))
