import dataclasses
import io
import json
import os
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms, features
from sklearn.datasets import load_sample_image

import orthokit as ok
from orthokit import InputError, export_input
from orthokit.data import (
    PixelFormat,
    decode_splits,
    input_description,
    natural_format,
    open_source,
    pixel_chunks,
    to_pixels,
)
from orthokit.data.images import _format, _pixels

RAMP = np.linspace(0, 1, 48).reshape(6, 8)
LEVELS = np.round(255 * RAMP)
GREY, COLOUR = PixelFormat(6, 8, 1), PixelFormat(6, 8, 3)


def saved(path, pixels, **options):
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def read(path, form=None):
    return to_pixels([path], form or natural_format([path]))[0].squeeze(2).numpy().astype(int)


def reason(item, form=COLOUR):
    (chunk,) = pixel_chunks([item], form)
    ((name, why),) = chunk.failures
    return f"{name.name}: {why}"


def tiff(path, values, white_is_zero=False):
    """Write a TIFF by hand, as Pillow writes few of these types."""
    height, width, bands = np.atleast_3d(values).shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 262: 2 if bands == 3 else 1 - white_is_zero}
    tags |= {273: 8, 277: bands, 279: values.nbytes, 339: "uif".index(values.dtype.kind) + 1}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + values.nbytes)
    path.write_bytes(header + values.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4))
    return path


def deep_colour_png(path, values):
    height, width, bands = values.shape
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2 if bands == 3 else 6, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def display_p3():
    """Return sRGB's profile with Display P3's primaries, adapted to D50. The two share a tone curve."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"r": (0.5151, 0.2412, -0.0011),
        b"g": (0.292, 0.6922, 0.0419),
        b"b": (0.1571, 0.0666, 0.7841),
    }
    for name, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(name + b"XYZ") + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("u2", 100, 4095), ("i2", -1024, 3071), ("i4", -5, 10**6), ("u4", 10**9, 4 * 10**9), ("f4", -0.5, 0.25)],
)
def test_a_sets_own_range_is_found_kept_and_used_for_later_images(tmp_path, dtype, low, high):
    values = (low + (high - low) * RAMP).astype(dtype)
    dark, bright = tiff(tmp_path / "dark.tif", values[:3]), tiff(tmp_path / "bright.tif", values[3:])
    form = natural_format([dark, bright])
    assert form == PixelFormat(3, 8, 1, file_range=(low, high))
    assert PixelFormat(**json.loads(json.dumps(dataclasses.asdict(form)))) == form
    np.testing.assert_allclose(read(dark, form), LEVELS[:3], atol=1)
    assert to_pixels(values[None, 3:], form)[0, ..., 0].tolist() == read(bright, form).tolist()


def test_twelve_bits_in_a_png_survive_a_hot_pixel(tmp_path):
    values = np.tile(np.uint16(4095 * RAMP), (20, 20))
    values[0, 0] = 65535
    np.testing.assert_allclose(read(saved(tmp_path / "scan.png", values))[6:12, :8], LEVELS, atol=1)


@pytest.mark.parametrize("write", [deep_colour_png, tiff])
def test_twelve_bit_colour_keeps_its_low_bytes(tmp_path, write):
    colours = np.dstack([RAMP, 1 - RAMP, RAMP / 2])
    found = read(write(tmp_path / "scan", np.uint16(4095 * colours)))
    np.testing.assert_allclose(found, 255 * colours, atol=0.6)


def test_a_model_without_a_range_reads_sixteen_bits_in_full(tmp_path):
    values = np.uint16(30_000 * RAMP)
    assert read(saved(tmp_path / "a.png", values), GREY).tolist() == np.round(values / 257).tolist()
    assert "floating-point" in reason(tiff(tmp_path / "b.tif", np.float32(RAMP)))


@pytest.mark.parametrize(("dtype", "top"), [("u1", 255), ("u2", 65535), ("u2", 4095), ("f4", 1)])
def test_white_at_zero_is_not_a_negative(tmp_path, dtype, top):
    path = tiff(tmp_path / "film.tif", (top * (1 - RAMP)).astype(dtype), white_is_zero=True)
    np.testing.assert_allclose(read(path), LEVELS, atol=1)


def test_transparency_is_white_at_sixteen_bits_too(tmp_path):
    expected = np.where(RAMP == 0, 255, LEVELS)
    values = np.uint16(65535 * RAMP)
    np.testing.assert_allclose(read(saved(tmp_path / "a.png", values, transparency=0)), expected, atol=1)
    layers = np.dstack([values, values, values, np.where(RAMP == 0, 0, 65535)])
    np.testing.assert_allclose(read(deep_colour_png(tmp_path / "b.png", layers))[..., 1], expected, atol=1)


@pytest.mark.parametrize(("size", "side"), [((68, 68), 8), ((521, 517), 64), ((261, 523), 32)])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_jpeg_with_odd_sides_is_not_shifted(tmp_path, size, side, orientation):
    waves = np.uint8(127 + 60 * np.sin(np.indices(size[::-1]) / min(size) * 20).sum(0))
    (exif := Image.Exif())[0x0112] = orientation
    path = saved(tmp_path / "odd.jpg", waves, quality=95, exif=exif)
    full = np.asarray(Image.open(path).resize((side, side), Image.Resampling.BILINEAR))
    expected = np.rot90(full, -1) if orientation == 6 else full
    np.testing.assert_allclose(
        read(path, PixelFormat(side, side, 1))[1:-1, 1:-1], expected[1:-1, 1:-1], atol=3
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("count", [2, 3])
def test_pages_are_channels(tmp_path, count, dtype):
    planes = [LEVELS, 255 - LEVELS, LEVELS // 2][:count]
    first, *others = (
        Image.fromarray(dtype(plane) * dtype(16 if dtype == np.uint16 else 1)) for plane in planes
    )
    path = saved(tmp_path / "cells.tif", first, save_all=True, append_images=others)
    assert read(path).tolist() == np.dstack([*planes, 0 * RAMP][:3]).tolist()


def test_a_stack_is_refused_and_a_preview_is_ignored(tmp_path):
    page = Image.fromarray(np.uint8(LEVELS))
    assert "4 pages" in reason(saved(tmp_path / "a.tif", page, save_all=True, append_images=[page] * 3))
    assert "2 pages" in reason(
        saved(tmp_path / "b.tif", page.convert("RGB"), save_all=True, append_images=[page])
    )
    path = saved(tmp_path / "c.tif", page, save_all=True, append_images=[page.reduce(2)])
    assert read(path).tolist() == LEVELS.tolist()


@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.jpg", "RGB")]
)
def test_a_colour_profile_is_applied(tmp_path, name, mode):
    image = Image.new("RGB", (8, 6), (200, 60, 50)).convert(mode, palette=Image.Palette.ADAPTIVE)
    path = saved(tmp_path / name, image, icc_profile=display_p3(), quality=100, keep_rgb=True)
    assert Image.open(path).convert("RGB").getpixel((3, 3)) == (200, 60, 50)
    np.testing.assert_allclose(read(path)[3, 3], (217, 42, 39), atol=1.5)
    assert read(path, GREY)[3, 3] == pytest.approx(0.299 * 217 + 0.587 * 42 + 0.114 * 39, abs=1.5)


def test_a_damaged_profile_is_ignored(tmp_path):
    path = saved(tmp_path / "a.png", Image.new("RGB", (8, 6), (200, 60, 50)), icc_profile=display_p3()[:99])
    assert read(path)[0, 0].tolist() == [200, 60, 50]


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_is_read_upright(tmp_path, orientation):
    photo = Image.fromarray(load_sample_image("flower.jpg")).resize((96, 64))
    (exif := Image.Exif())[0x0112] = orientation
    pillow_heif.from_pillow(photo).save(tmp_path / "a.heic", quality=95, exif=exif.tobytes())
    expected = np.rot90(photo, -1) if orientation == 6 else np.asarray(photo)
    assert np.abs(read(tmp_path / "a.heic") - expected).mean() < 5
    (tmp_path / "b.heic").write_bytes((tmp_path / "a.heic").read_bytes()[:900])
    assert reason(tmp_path / "b.heic").startswith("b.heic: ")


def test_a_stereo_photo_is_its_first_picture(tmp_path):
    left, right = (Image.new("RGB", (8, 6), colour) for colour in ("white", "black"))
    assert read(saved(tmp_path / "a.MPO", left, save_all=True, append_images=[right])).min() == 255


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mistyped_tag_spoils_neither_the_photo_nor_its_orientation(tmp_path):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    path = saved(tmp_path / "a.jpg", np.uint8(LEVELS), exif=exif, quality=100)
    np.testing.assert_allclose(read(path), np.rot90(LEVELS, -1), atol=1)
    assert (
        read(saved(tmp_path / "b.png", np.uint8(LEVELS), exif=b"Exif\0\0nonsense")).tolist()
        == LEVELS.tolist()
    )


def test_what_cannot_be_read_is_named_with_its_cause(tmp_path):
    (tmp_path / "scan.dcm").write_bytes(bytes(128) + b"DICM" + bytes(99))
    assert reason(tmp_path / "scan.dcm").startswith("scan.dcm: DICOM")
    for mode in ("LA", "RGBA"):
        drawing = Image.fromarray(np.uint8(np.dstack([0 * RAMP + 255, LEVELS]))).convert(mode)
        assert "white drawing on transparency" in reason(saved(tmp_path / "icon.png", drawing))
    assert "NaN" in reason(
        tiff(tmp_path / "a.tif", np.full((6, 8), np.nan, "f4")), PixelFormat(6, 8, 1, 255, (0, 1))
    )
    assert reason(b"litter") == "image 0: not an image in a format that Pillow reads"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_or_a_folder_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "x.jpg")
    assert reason(tmp_path / "x.jpg") == "x.jpg: not a regular file"
    assert reason(tmp_path).endswith("not a regular file")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["AVIF", "WEBP", "GIF", "PNG", "JPEG", "TIFF"])
def test_damage_anywhere_is_a_failure_and_never_a_crash(kind):
    if kind == "AVIF" and not features.check("avif"):
        pytest.skip("needs Pillow with AVIF")
    whole = saved(io.BytesIO(), np.uint8(np.dstack([LEVELS] * 3)), format=kind).getvalue()
    damaged = [whole[:start] + bytes(9) + whole[start + 9 :] for start in range(0, len(whole), 9)]
    (chunk,) = pixel_chunks(damaged, COLOUR)
    assert 0 < len(chunk.failures) == len(damaged) - len(chunk.rows)


def test_paths_bytes_and_pil_images_are_read_alike_and_left_alone(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    path = saved(tmp_path / "a.png", np.uint16(65535 * RAMP), exif=exif)
    opened = Image.open(path)
    (chunk,) = pixel_chunks([path, path.read_bytes(), opened, opened], PixelFormat(8, 6, 1))
    assert chunk.pixels[..., 0].tolist() == [np.rot90(LEVELS, -1).tolist()] * 4
    assert chunk.files == [path, None, None, None]
    photo = Image.open(saved(tmp_path / "b.jpg", Image.new("RGB", (600, 600))))
    to_pixels([photo], GREY)
    assert (opened.size, opened.getexif()[0x0112], photo.size) == ((8, 6), 6, (600, 600))


def test_an_exports_input_is_what_prediction_reads(tmp_path):
    scan = saved(tmp_path / "scan.png", np.uint16(4095 * RAMP))
    icon = saved(tmp_path / "icon.png", np.uint8(np.dstack([0 * RAMP, 255 - LEVELS])))
    description = json.dumps(input_description(natural_format([scan])))
    found = export_input([str(scan), icon.read_bytes()], description)
    assert (found.dtype, found.shape) == (np.float32, (2, 1, 6, 8))
    np.testing.assert_allclose(found[:, 0], [RAMP, RAMP], atol=1 / 255)
    standardised = np.float32(RAMP[None, None] * 4 - 2)
    assert np.array_equal(
        export_input(standardised, input_description(natural_format(standardised))), standardised
    )
    with pytest.raises(InputError, match="metadata"):
        export_input(scan, '["cat", "dog"]')


def test_a_run_and_its_export_keep_the_range_of_twelve_bit_scans(tmp_path):
    """The classes lie 80 levels apart, which is a third of one level if 65535 is white."""
    random = np.random.default_rng(0)
    for number in range(40):
        (folder := tmp_path / "scans" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        saved(folder / f"{number}.png", np.uint16(random.integers(60, size=(8, 8)) + 1970 + number % 2 * 80))
    run = ok.train(
        tmp_path / "scans", out=tmp_path / "run", width=0.1, epochs=8, report=False, progress=False
    )
    model, files = ok.load(run), [tmp_path / "scans/a/0.png", tmp_path / "scans/b/1.png"]
    assert [prediction.label for prediction in model.predict(files)] == ["a", "b"]
    files.append(saved(tmp_path / "icon.png", np.uint8(np.dstack([0 * RAMP, LEVELS]))))
    metadata = {"input": ""}
    program = torch.export.load(model.export(tmp_path / "model.pt2"), extra_files=metadata).module()
    probabilities, *_ = program(torch.from_numpy(ok.export_input(files, metadata["input"])))
    torch.testing.assert_close(probabilities, model.probabilities(files), atol=1e-4, rtol=0)


SCALES = {
    "0 to 1": RAMP,
    "0 to 255": 255 * RAMP,
    "standardised": (RAMP - 0.45) / 0.225,
    "standardised, mostly black": (RAMP - 0.13) / 0.31,
    "-1 to 1": 2 * RAMP - 1,
    "centred": RAMP - 0.5,
    "centred bytes": 255 * RAMP - 120,
    "12 bits": 4095 * RAMP,
}


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (trained, given)
        for trained in ("0 to 1", "0 to 255")
        for given in SCALES
        if given not in (trained, "0 to 1")
    ]
    + [("standardised", "0 to 255"), ("12 bits", "0 to 1"), ("12 bits", "standardised")],
)
def test_floats_on_another_scale_are_refused(trained, given):
    form = natural_format(SCALES[trained][None])
    noisy = SCALES[trained] + np.ptp(SCALES[trained]) * 0.1 * np.cos(99 * RAMP)
    assert to_pixels(noisy[None], form).dtype == torch.float32
    with pytest.raises(InputError, match="Scale them as those were"):
        to_pixels(SCALES[given][None], form)
    with pytest.raises(InputError, match="Scale them as those were"):
        next(pixel_chunks(SCALES[given][None], form))


def test_fractions_mean_the_same_to_a_model_of_0_to_255_unless_they_could_be_whole_levels():
    form = natural_format(SCALES["0 to 255"][None])
    torch.testing.assert_close(*(to_pixels(SCALES[name][None], form) for name in ("0 to 1", "0 to 255")))
    with pytest.raises(InputError, match="Scale them as those were"):
        to_pixels(SCALES["0 to 1"][None].round(), form)


@pytest.mark.parametrize("given", ["0 to 1", "0 to 255", "standardised"])
def test_a_model_of_deep_files_refuses_floats_on_a_usual_scale(given):
    with pytest.raises(InputError, match="white at 4095"):
        to_pixels(SCALES[given][None], PixelFormat(6, 8, 1, file_range=(0, 4095)))


@pytest.mark.parametrize("check_first", [True, False])
def test_the_scale_is_judged_on_the_whole_array_and_a_nan_is_located(monkeypatch, check_first):
    monkeypatch.setattr(_pixels, "_CHUNK_ENTRIES", 2 * RAMP.size)
    images = np.stack([RAMP] * 2 + [255 * RAMP] * 2 + [RAMP] * 2)
    assert len(list(pixel_chunks(images, GREY, check_first=check_first))) == 3
    images[5, 1, 1] = np.nan
    with pytest.raises(InputError, match="Image 5 of the array holds NaN"):
        list(pixel_chunks(images, GREY, check_first=check_first))


def test_an_array_is_scanned_once_before_it_is_converted(monkeypatch):
    images, scanned = np.random.default_rng(0).random((40, 6, 8)), []

    def scan(some, *rest, real=_format.value_range):
        scanned.append(len(some))
        return real(some, *rest)

    for module in (_format, _pixels):
        monkeypatch.setattr(module, "value_range", scan)
    monkeypatch.setattr(_pixels, "_CHUNK_ENTRIES", 10 * RAMP.size)
    source = open_source((images, np.arange(40) % 2))
    decode_splits(source, natural_format(source.parts["train"].images))
    assert scanned == [40, 10, 10, 10, 10]
