"""The same images, in every form that data can take, are the same data."""

import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset, TensorDataset
from torchvision import datasets, transforms

from orthokit import InputError
from orthokit.data import PixelFormat, decode_splits, natural_format, open_source

CLASSES = {"001": 0, "1.0": 1, "café, noir": 2}


@pytest.fixture(scope="module")
def root(tmp_path_factory, write_folder):
    return write_folder(tmp_path_factory.mktemp("forms") / "images", CLASSES, count=10).parent


def rows_of(root):
    return [(f"images/{name}/{number}.png", name) for name in CLASSES for number in range(10)]


def digest(data):
    """It covers the classes, and each split's pixels and labels in order, which decide the predictions."""
    return decode_splits(open_source(data), PixelFormat(8, 8, 1)).digest()


def table(rows, header="path,label", line='"{0}","{1}"', end="\n"):
    return end.join([header, *(line.format(*row) for row in rows)]) + end


TABLES = {
    "clean": table,
    "Excel": lambda rows: "\ufeff" + table(rows, end="\r\n"),
    "old Mac": lambda rows: table(rows, end="\r"),
    "semicolons": lambda rows: table(rows, "path;label", "{0};{1}"),
    "a separator hint": lambda rows: table(rows, "sep=;\npath;label", "{0};{1}"),
    "tabs": lambda rows: table(rows, "path\tlabel", "{0}\t{1}"),
    "other titles and order": lambda rows: table(rows, "Notes,CLASS, File Name ", ',"{1}","{0}"'),
    "a pandas index": lambda rows: table(rows, ",image_path,labels", '7,"{0}","{1}"'),
    "an id beside the path": lambda rows: table(rows, "id,path,label", '7,"{0}","{1}"'),
    "a title": lambda rows: table(rows, "My photos, 2026,\n,,\npath,label,", '"{0}","{1}",'),
    "empty rows": lambda rows: table(rows, end="\n,\n\n"),
    "spaces": lambda rows: table(rows, "path , label", ' "{0}", "{1}" '),
    "no header": lambda rows: table(rows, "", "{1};{0}"),
    "unknown titles": lambda rows: table(rows, "Bild;Art", "{0};{1}"),
    "Windows paths": lambda rows: table(
        [(".\\" + path.upper().replace("/", "\\"), name) for path, name in rows]
    ),
    "macOS accents": lambda rows: table(rows).replace("é", "e\u0301"),
    "no suffixes": lambda rows: table(rows, "id,label").replace(".png", ""),
    "shuffled, and joined to itself": lambda rows: table(rows[::-1]) + table(rows[:4]),
    "what predict prints": lambda rows: table(rows, "path,label,confidence", '"{0}","{1}",0.9'),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_as_people_save_it_is_the_folder(root, form):
    (root / "labels.csv").write_bytes(TABLES[form](rows_of(root)).encode())
    assert digest(root / "labels.csv") == digest(root / "images")


def test_a_table_may_give_splits_and_ids_that_a_spreadsheet_shortened(root, tmp_path):
    for number in range(6):
        shutil.copy(root / rows_of(root)[number][0], tmp_path / f"{number:03}.png")
    lines = [f"{number},{'ab'[number % 2]},{'Test' if number > 3 else 'train'}" for number in range(6)]
    (tmp_path / "t.csv").write_text("\n".join(["id,label,split", *lines]))
    assert [file.name for file in open_source(tmp_path / "t.csv").parts["test"].images] == [
        "004.png",
        "005.png",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\na.png,\nb.png,dog", "line 2: the label is empty"),
        (b"path,label\na.png,cat\na.png,dog", "'dog' here and 'cat' on line 2"),
        (b"path,label\na.png,cat, black", "more cells than columns"),
        (b'path,label\na.png,"cat\nb.png,dog', "quotation mark"),
        (b"path,label\na.png,dog\nb.png,Dog.", "line 3: 'Dog.' is nearly 'dog' of line 2"),
        (b"path,label\nTotal,2", "no image 'Total'"),
        (b"path,label,split\na.png,cat,later", "'later'"),
        (b"path,class,category\na.png,cat,pet", "'class' and 'category'"),
        (b"a,b,c\na.png,cat,pet", "Title them path and label"),
        (b"path,label\n", "lists no images"),
        ("path,label\na.png,café".encode("cp1252"), "CSV UTF-8"),
        (b"path,label\na.png,cat\nb.png,dog", r"(?s)a\.png: No such file.*b\.png"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        digest(tmp_path / "t.csv")


def test_a_group_column_follows_its_images(tmp_path):
    (tmp_path / "a.png").touch()
    (tmp_path / "t.csv").write_text("path,label,group\nb.png,dog,p2\nc.png,cat,p1\na.png,dog,p3")
    assert open_source(tmp_path / "t.csv").parts["train"].groups.tolist() == ["p1", "p3", "p2"]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_pairs_and_datasets_are_the_folder(root):
    files = [root / path for path, _ in rows_of(root)]
    images, names = (
        np.stack([np.asarray(Image.open(file)) for file in files]),
        [name for _, name in rows_of(root)],
    )
    folder = datasets.ImageFolder(root / "images")
    numbered = TensorDataset(torch.tensor(images)[:, None], torch.tensor(folder.targets))
    numbered.classes = folder.classes
    forms = [
        (images, names),
        (torch.tensor(images)[:, None], np.array(names, object)),
        folder,
        Subset(numbered, range(30)),
        Stream(list(zip(images, names, strict=True))),
    ]
    assert {digest(form) for form in forms} == {digest(root / "images")}
    floats = open_source(datasets.ImageFolder(root / "images", transforms.ToTensor())).parts["train"]
    assert natural_format(floats.images) == PixelFormat(8, 8, 3, 1.0)
    np.testing.assert_allclose(floats.images[..., 0] * 255, images, atol=1e-4)
    assert open_source((images, np.eye(3)[folder.targets])).parts["train"].labels.tolist() == folder.targets


class Transformed(torch.utils.data.Dataset):
    images = torch.rand(40, 1, 8, 8, generator=torch.Generator().manual_seed(0))

    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), index % 2


class Shuffled(IterableDataset):
    def __init__(self, transform):
        self.items = Transformed(transform)

    def __iter__(self):
        return (self.items[index] for index in torch.randperm(len(self.items)).tolist())


def random_states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


OWN_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize("kind", [Transformed, Shuffled])
@pytest.mark.parametrize(
    "transform",
    [
        transforms.RandomHorizontalFlip(),
        transforms.Compose([transforms.ToPILImage(), transforms.RandomRotation(20)]),
        lambda image: image * random.random(),
        lambda image: image * np.random.rand(),
        lambda image: image * OWN_GENERATOR.random(),
    ],
)
def test_a_random_transform_is_refused_and_no_generator_moves(kind, transform):
    before = random_states()
    with pytest.raises(InputError, match=r'transform=f.*augment="photo"'):
        open_source(kind(transform))
    assert random_states() == before


def test_a_rare_random_transform_is_refused():
    with pytest.raises(InputError, match="frozen"):
        open_source(Transformed(transforms.RandomVerticalFlip(0.01)))


@pytest.mark.parametrize("kind", [Transformed, Shuffled])
def test_a_draw_that_changes_no_image_is_harmless(kind):
    before = random_states()
    images = open_source(kind(transforms.RandomHorizontalFlip(0))).parts["train"].images
    assert sorted(images.ravel()) == sorted(Transformed.images.numpy().ravel())
    assert random_states() == before


def test_copies_of_an_image_never_straddle_a_cut():
    images = np.random.default_rng(0).integers(256, size=(40, 4, 4), dtype=np.uint8)
    data = decode_splits(open_source((np.tile(images, (3, 1, 1)), np.arange(120) % 2)), PixelFormat(4, 4, 1))
    seen = [
        {image.numpy().tobytes() for image in split.pixels()} for split in (data.train, data.val, data.test)
    ]
    assert [len(images) for images in seen] == [28, 4, 8]
    assert len(set.union(*seen)) == 40


def test_inputs_past_a_limit_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="100,001 classes"):
        open_source((np.zeros((100_001, 1, 1), np.uint8), np.arange(100_001)))
    (tmp_path / "a").mkdir()
    (tmp_path / "b").mkdir()
    for name in "ab":
        (tmp_path / name / "huge.ppm").write_bytes(b"P6 100000 100000 255\n")
    with pytest.raises(InputError, match="limit of 300,000,000 pixels"):
        digest(tmp_path)
    np.savez_compressed(tmp_path / "big.npz", x_train=np.zeros((100, 99, 99), np.uint8))
    monkeypatch.setattr("orthokit.data.readers._arrays.MOST_ARCHIVE_BYTES", 100_000)
    with pytest.raises(InputError, match="unpacks to"):
        open_source(tmp_path / "big.npz")


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_passes_pillows_limit(tmp_path):
    (tmp_path / "phone.ppm").write_bytes(b"P6 16320 12240 255\n")
    limit = Image.MAX_IMAGE_PIXELS
    assert natural_format([tmp_path / "phone.ppm"]) == PixelFormat(12240, 16320, 3)
    assert limit == Image.MAX_IMAGE_PIXELS
