"""Folders and tables as people get them. Listing decodes nothing, so the images here are empty files."""

import json
import os
import random
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import orthokit as ok
from orthokit import InputError
from orthokit.data import list_images, open_source

CLASSES = ["cat", "dog", "fox"]
COUNT = 12


def expand(pattern, numbers=range(COUNT)):
    """Image ``i`` is of class ``c``, whose number is ``k``."""
    return [
        pattern.format(
            i=i,
            k=i % 3,
            c=CLASSES[i % 3],
            half=i % 2,
            hot=", ".join(str(int(k == i % 3)) for k in range(3)),
            late=i >= 9,
            split="test" if i >= 9 else "train",
        )
        for i in numbers
    ]


def table(header, row, numbers=range(COUNT)):
    return "\n".join([header, *expand(row, numbers)]).lstrip("\n") + "\n"


def write(root, *items):
    """Each item is a pattern of files' paths, or a dict from a table's path to its text."""
    for item in items:
        for name, text in (item if isinstance(item, dict) else dict.fromkeys(expand(item), "")).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, "utf-8")
    return root


def sizes(source):
    """Return each split's size, after checking that every file is there and has its true class."""
    assert source.classes == CLASSES
    for part in source.parts.values():
        assert all(file.is_file() for file in part.images)
        assert part.labels.tolist() == [int(re.findall(r"\d+", f.name)[-1]) % 3 for f in part.images]
    return {split: len(part.images) for split, part in source.parts.items()}


def offered(data, **options):
    """Return what each command of a refusal opens, by its meaning."""
    with pytest.raises(InputError) as refusal:
        open_source(data, **options)
    sources = {}
    for meaning, command in re.findall(r"^  (.*?): orthokit train (.*)", str(refusal.value), re.MULTILINE):
        path, *flags = shlex.split(command)
        names = [flag.removeprefix("--").replace("-", "_") for flag in flags[::2]]
        sources[meaning] = open_source(path, **dict(zip(names, flags[1::2], strict=True)))
    return sources


def studio_task(i):
    result = [{"type": "choices", "from_name": "choice", "value": {"choices": [CLASSES[i % 3]]}}]
    annotations = [{"id": i, "completed_by": i % 2, "result": result}]
    return {
        "id": i,
        "annotations": annotations,
        "file_upload": f"p{i}.jpg",
        "data": {"image": f"/data/upload/6/p{i}.jpg"},
    }


ALL, TWO, SPLIT = {"train": 12}, {"train": 12, "test": 12}, {"train": 9, "test": 3}
THREE = TWO | {"val": 12}
# Each case's files, its splits' sizes, and some words of the summary.
READ = {
    "bare ids": (
        ["train_images/a{i}.png", "test_images/b{i}.png", {"train.csv": table("image_id,label", "a{i},{c}")}],
        ALL,
        "12, in test_images/",
    ),
    "ids that both folders use": (
        [
            "train/{i}.png",
            "test/{i}.png",
            {
                "trainLabels.csv": table("id,kind", "{i},{c}"),
                "test.csv": table("id", "{i}"),
                "sampleSubmission.csv": table("id,kind", "{i},fox"),
            },
        ],
        ALL,
        "column 'kind' of trainLabels.csv",
    ),
    "test images with other columns": (
        [
            "jpeg/train/a{i}.jpg",
            "jpeg/test/b{i}.jpg",
            {
                "train.csv": table("name,site,target", "a{i},{half},{c}"),
                "test.csv": table("name,site", "b{i},{half}"),
            },
        ],
        ALL,
        "'target'",
    ),
    "a table for each split": (
        [
            "images/{i}.png",
            {
                "train.csv": table("file,label", "{i}.png,{c}", range(9)),
                "test.csv": table("file,label", "{i}.png,{c}", range(9, 12)),
            },
        ],
        SPLIT,
        "test.csv, train.csv",
    ),
    "doubled split folders": (
        ["seg_train/seg_train/{c}/{i}.png", "seg_test/seg_test/{c}/{i}.png", "seg_pred/seg_pred/{i}.png"],
        TWO,
        "12, in seg_pred/",
    ),
    "sets": (["training_set/{c}/{i}.png", "test_set/{c}/{i}.png"], TWO, "given splits: train, test"),
    "run-together splits": (
        ["x/TrainImages/{c}/{i}.png", "x/testset/{c}/{i}.png", "x/Dev-1/{c}/{i}.png"],
        THREE,
        "x/TrainImages/",
    ),
    "splits within classes": (["{c}/train/{i}.png", "{c}/test/{i}.png"], TWO, "given splits"),
    "split lists": (
        [
            "images/{c}/{i}.jpg",
            {
                "meta/train.txt": table("", "{c}/{i}", range(9)),
                "meta/test.txt": table("", "{c}/{i}", range(9, 12)),
            },
        ],
        SPLIT,
        "meta/test.txt",
    ),
    "classes in names": (["train/{c}.{i}.jpg", "test1/{i}.jpg"], ALL, "file names in train/"),
    "classes in a repository's names": (
        [
            "IMAGES/{c}_{i}.jpg",
            "IMAGES/{c}_3{i}.jpg",
            "Validation_Images/{c} ({i}).jpg",
            {"Figures/plan.jpg": ""},
        ],
        {"train": 24, "val": 12},
        "Figures/",
    ),
    "a wrapper": (["Images/{c}/{i}.png"], ALL, "folders in Images/"),
    "wrappers and a preview": (
        ["pets-main/data/{c}/{i}.png", {"pets-main/docs/logo.png": "", "cover.png": ""}],
        ALL,
        "pets-main/data/",
    ),
    "a copy inside": (["{c}/{i}.png", "pets/{c}/{i}.png"], ALL, "pets/ is a second copy"),
    "a copy of splits inside": (
        [f"x/{copy}{split}/{{c}}/{{i}}.png" for copy in ("", "x/") for split in ("train", "test")],
        TWO,
        "x/x/ is a second copy",
    ),
    "metadata": (
        [
            {f"batch{i % 2}/{i}.png": "" for i in range(12)},
            {"metadata.csv": table("file_name,label", "batch{half}/{i}.png,{c}")},
        ],
        ALL,
        "metadata.csv",
    ),
    "metadata as JSON lines": (
        [
            *(f"{split}/{{i}}.png" for split in ("train", "test")),
            {
                f"{split}/metadata.jsonl": table(
                    "", '{{"file_name": "{i}.png", "text": "a {i}", "label": "{c}"}}'
                )
                for split in ("train", "test")
            },
        ],
        TWO,
        "metadata.jsonl",
    ),
    "metadata above days": (
        [
            {f"{['mon', 'tue'][i % 2]}/{i}.png": "" for i in range(12)},
            {
                "metadata.csv": table("file_name,label", "{half}/{i}.png,{c}")
                .replace("0/", "mon/")
                .replace("1/", "tue/")
            },
        ],
        ALL,
        "'label'",
    ),
    "a table for one split": (
        [
            "train/{c}/images/{i}.JPEG",
            "val/images/val_{i}.JPEG",
            "test/images/test_{i}.JPEG",
            {"val/val_annotations.txt": table("", "val_{i}.JPEG\t{c}\t{half}\t{k}\t9\t9")},
            {
                f"train/{c}/{c}_boxes.txt": table("", "{i}.JPEG\t{half}\t{late:d}\t9\t9", range(k, 12, 3))
                for k, c in enumerate(CLASSES)
            },
        ],
        {"train": 12, "val": 12},
        "12, in test/",
    ),
    "a table for the test split": (
        [
            "Train/{c}/{i}.png",
            "Test/t{i}.png",
            {"Test.csv": table("Width;Path;Kind", "{half};Test/t{i}.png;{c}")},
        ],
        TWO,
        "'Kind'",
    ),
    "one-hot": (
        [
            *(f"{s}/{{i}}.jpg" for s in ("train", "valid", "test")),
            {
                f"{s}/_classes.csv": table("filename, cat, dog, fox", "{i}.jpg, {hot}")
                for s in ("train", "valid", "test")
            },
        ],
        THREE,
        "one-hot",
    ),
    "one-hot with unlabelled rows": (
        [
            "a{i}.jpg",
            {
                "b.jpg": "",
                "c.jpg": "",
                "truth.csv": table("image,cat,dog,fox,Unlabeled", "a{i},{hot},0.0") + "b,0,0,0,1\nc,0,0,0,0",
            },
        ],
        ALL,
        "left out: 2",
    ),
    "upload paths": (
        [
            "{i}-p.jpg",
            {"project.csv": table("annotator,choice,id,image", "{half},{c},{i},/data/upload/1/{i}-p.jpg")},
        ],
        ALL,
        "'choice'",
    ),
    "uploads with a hash, one not labelled": (
        [
            "my p{i}.jpg",
            {
                "x.jpg": "",
                "project.csv": table(
                    "annotator,animal,image", "{half},{c},/data/upload/1/0a1b2c3d-my%20p{i}.jpg"
                )
                + "1,,/x.jpg",
            },
        ],
        ALL,
        "left out: 1",
    ),
    "nested JSON": (
        [
            "images/p{i}.jpg",
            {"export.json": json.dumps(list(map(studio_task, range(12)))).replace("/", "\\/")},
        ],
        ALL,
        "choices",
    ),
    "another machine's paths": (
        [
            "train/{c}/{i}.png",
            "test/{c}/{i}.png",
            {"all.csv": table("path,label", "C:\\me\\train\\{c}\\{i}.png,{c}")},
        ],
        TWO,
        "folders",
    ),
    "a table that numbers the folders": (
        ["{c}/{i}.png", {"all.csv": table("path,label,phase", "{c}/{i}.png,{k},{split}")}],
        SPLIT,
        "'phase'",
    ),
    "tables of other things": (
        [
            "{c}/{i}.png",
            {
                "classes.csv": "id,label\n0,ant\n1,bee\n2,cow",
                "sizes.csv": table("file,width", "{c}/{i}.png,{half}"),
                "predictions.csv": table("path,label", "{c}/{i}.png,{half}"),
            },
        ],
        ALL,
        "the folders",
    ),
    "masks": (["{c}/{i}.png", "{c}/{i}_mask.png"], ALL, "masks left out: 12"),
    "masks in folders": (
        ["{c}/images/{i}.jpg", "{c}/masks/{i}.png", "{c}/images/{i}-GT_2.png"],
        ALL,
        "masks left out: 24",
    ),
    "masks beside a table's images": (
        ["images/a{i}.jpg", "masks/a{i}.png", {"t.csv": table("id,label", "a{i},{c}")}],
        ALL,
        "masks left out: 12",
    ),
    "two spellings of a folder": (
        ["train/{c}/{i}.png", {"test/Dog/1.png": "", "test/cat/0.png": ""}],
        {"train": 12, "test": 2},
        "'dog' and 'Dog'",
    ),
    "a test folder within itself": (
        ["signs_train/signs_train/{c}/{i}.png", "signs_test/signs_test/{i}.png"],
        ALL,
        "12, in signs_test/",
    ),
    "test images in batches": (["train/{c}/{i}.png", "test/batch{half}/{i}.png"], ALL, "12, in test/"),
    "two copies of a table's images": (
        [
            {f"{top}_images_{i % 2}/a{i}.png": str(i) for i in range(12) for top in "ab"},
            {"t.csv": table("id,label", "a{i},{c}")},
        ],
        ALL,
        "12, in b_images_0/, b_images_1/",
    ),
    "lists that leave some out": (
        [
            "{c}/{i}.png",
            {
                "TrainImages.txt": table("", "{c}/{i}.png", range(7)),
                "TestImages.txt": table("", "{c}/{i}.png", range(9, 12)),
            },
        ],
        SPLIT,
        "taken as training images: 2",
    ),
    "folders within classes": (["{c}/{c}{half}/{i}.png"], ALL, "--labels subfolders"),
    "a space after a folder": (["{c}/{i}.png", {"fox /14.png": ""}], {"train": 13}, "one class"),
}


@pytest.mark.parametrize("case", READ)
def test_a_download_is_read_as_it_lies(tmp_path, case):
    items, expected, said = READ[case]
    source = open_source(write(tmp_path, *items))
    assert sizes(source) == expected
    assert said in source.reading
    assert "\n" not in source.reading
    used = {file for part in source.parts.values() for file in part.images}
    assert set(list_images(tmp_path)[0]) - used <= set(source.skipped)


@pytest.mark.parametrize("case", READ)
def test_wrapping_folders_and_an_archive_change_nothing(tmp_path, monkeypatch, case):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    items, expected, _ = READ[case]
    draw = random.Random(case)
    wrappers = draw.choices(["archive (1)", "data", "v2.1", "project-main", "Images"], k=draw.randint(1, 3))
    write(tmp_path.joinpath("top", *wrappers), *items)
    assert sizes(open_source(shutil.make_archive(tmp_path / "download", "zip", tmp_path / "top"))) == expected


def with_row(text, number, row):
    lines = text.splitlines()
    lines[number] = row
    return "\n".join(lines) + "\n"


NOTES = table("path,label,note", "{i}.png,{c},fine")
TABLES = {
    "data set": (table("class id,filepaths,labels,data set", "{k},{i}.png,{c},{split}"), SPLIT),
    "partition": (table("path,label,partition", "{i}.png,{c},{split}"), SPLIT),
    "any title": (table("Bild;Art;Zweck", "{i}.png;{c};{split}ing"), SPLIT),
    "no titles": (table("", "{split} {i}.png {c}"), SPLIT),
    "is_valid": (table("path,label,is_valid", "{i}.png,{c},{late}"), {"train": 9, "val": 3}),
    "is_test": (table("path,label,isTest", "{i}.png,{c},{late:d}"), SPLIT),
    "names beside numbers": (table("path,code,animal", "{i}.png,{k},{c}"), ALL),
    "one-hot as NumPy writes it": (
        re.sub(r" (\d)", r"\1.000e+00", table("file,cat,dog,fox", "{i}.png, {hot}")),
        ALL,
    ),
    "#N/A": (
        table("path,label", "{i}.png,{c}", range(9)) + "9.png,#N/A\n10.png,nan\n11.png,NULL",
        {"train": 9},
    ),
    "a stray quote": (with_row(NOTES, 3, '2.png,fox,"blurred'), ALL),
    "two stray quotes": (with_row(with_row(NOTES, 3, '2.png,fox,"blurred'), 9, '8.png,fox,5"'), ALL),
    "a stray quote before the label": (
        with_row(table("note,id,label", "fine,{i},{c}"), 3, '"dark,2,fox'),
        ALL,
    ),
    "a stray quote far from the end": (
        with_row(NOTES, 3, '2.png,fox,"blurred') + "0.png,cat,fine\n" * 10_000,
        ALL,
    ),
    "a note of two lines": (with_row(NOTES, 3, '2.png,fox,"blurred,\nand dark"'), ALL),
    "first rows with no suffix": (
        table("", "{i},{c}", range(2)) + table("", "{i}.png,{c}", range(2, 12)),
        ALL,
    ),
    "a title and no header": ("My photos, 2026\n" + table("", "{i}.png,{c}"), ALL),
    "a list of records": (
        json.dumps([{"file": f"{i}.png", "label": [CLASSES[i % 3]]} for i in range(12)]),
        ALL,
    ),
}


@pytest.mark.parametrize("case", TABLES)
def test_a_table_is_read_alone_and_in_its_folder(tmp_path, case):
    text, expected = TABLES[case]
    name = "t.json" if text.startswith("[") else "t.csv"
    write(tmp_path, "{i}.png", {name: text})
    assert sizes(open_source(tmp_path / name)) == sizes(open_source(tmp_path)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.png,cat,black\n" + table("", "{i}.png,{c}", range(1, 12)), "line 1: more cells"),
        (table("", "{i}.png,{c}") + "Total,12", "line 13: there is no image 'Total'"),
        (
            table("filename, cat, dog, fox", "{i}.png, {hot}", range(11)) + "11.png, 1, 1, 0",
            r"line 13: .*multi-label \(cat, dog\)",
        ),
        (
            table("filename, cat, dog, fox", "{i}.png, 1, {half}, {late:d}", range(1, 12)) + "0.png,0,1,0",
            "multi-label",
        ),
        (NOTES + '0.png,"{""choices"": [""cat"", ""dog""]}",', "line 14: it is multi-label"),
        (table("file,cat,dog,fox\n-,kg,m,s", "{i}.png,{hot}"), "line 2: .* neither 0 nor 1"),
        (
            table("file,cat,dog,fox", "{i}.png,{hot}", range(11)) + "11.png,0,0,#N/A",
            "line 13: '#N/A' in column 'fox' is neither",
        ),
        (NOTES + "0.png,dog,", "0.png is 'dog' here and 'cat' on line 2"),
        (table("path,label,phase", "{i}.png,{c},{split}") + "0.png,cat,tets", "line 14: the split is 'tets'"),
    ],
)
def test_no_row_is_dropped_in_silence(tmp_path, text, message):
    write(tmp_path, "{i}.png", {"t.csv": text})
    for data in (tmp_path, tmp_path / "t.csv"):
        with pytest.raises(InputError, match=message):
            open_source(data)


def test_odd_labels_are_named(tmp_path):
    write(
        tmp_path,
        "{i}.png",
        {"t.csv": table("path,label", "{i}.png,{k}", range(6)) + table("", "{i}.png,{k}.0", range(6, 12))},
    )
    source = open_source(tmp_path / "t.csv")
    assert (source.classes, "'1' and '1.0'" in source.reading) == (["0", "1", "2"], True)
    write(tmp_path, {"t.csv": table("path,label", "{i}.png,{c}").replace("fox", "NA")})
    source = open_source(tmp_path / "t.csv")
    assert (source.classes[0], "'NA' is taken as a class" in source.reading) == ("NA", True)
    write(tmp_path, {"t.csv": table("path,label", "{i}.png,{c}").replace("fox", "cat dog")})
    assert "'cat dog' is taken as one class" in open_source(tmp_path / "t.csv").reading


@pytest.mark.parametrize(
    "classes",
    [
        ("bullet train", "test tube", "cat"),
        ("valid", "invalid"),
        ("mask", "no_mask"),
        ("AA", "Aa", "aa"),
        ("photos", "drawings"),
        ("class0", "class1"),
        ("cat/images", "dog/images"),
    ],
)
def test_classes_with_odd_names_stay_classes(tmp_path, classes):
    source = open_source(write(tmp_path, *(name + "/{i}.png" for name in classes)))
    assert source.classes == sorted(name.split("/")[0] for name in classes)
    assert len(source.parts["train"].images) == COUNT * len(classes)


@pytest.mark.parametrize("copy", ["train/dog/copy.png", "test/dog/copy.bmp"])
def test_one_picture_in_two_classes_is_named(tmp_path, capsys, copy):
    pictures = np.random.default_rng(0).integers(256, size=(COUNT, 8, 8), dtype=np.uint8)
    names = [*expand("{split}/{c}/{i}.png"), copy, "train/dog/harmless.png"]
    root = write(tmp_path / "data", dict.fromkeys(names, ""))
    for name, picture in zip(names, [*pictures, *pictures[:2]], strict=True):
        Image.fromarray(picture).save(root / name)
    ok.train(root, out=tmp_path / "run", model="swift", epochs=1, report=False, progress=False)
    [line] = re.findall(r"also in another class: 2 \((.*)\)", capsys.readouterr().err)
    assert {Path(file).stem for file in line.split(", ")} == {"0", "copy"}


def test_a_class_in_every_split_may_have_the_name_of_one(tmp_path):
    write(tmp_path, *(f"{split}/{name}/{{i}}.png" for split in ("train", "test") for name in ("ann", "dev")))
    assert open_source(tmp_path).classes == ["ann", "dev"]


def test_an_unread_archive_is_named(tmp_path):
    with pytest.raises(InputError, match=r"If the data is in pets\.zip"):
        open_source(write(tmp_path, {"preview.png": "", "pets.zip": ""}))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no named pipes among files")
@pytest.mark.parametrize("name", ["x.csv", "x.zip", "x.npz"])
def test_a_pipe_is_never_opened(tmp_path, name):
    write(tmp_path, "{c}/{i}.png")
    for pipe in (name, "cat/x.jpg"):
        os.mkfifo(tmp_path / pipe)
    assert tmp_path / "cat/x.jpg" in open_source(tmp_path).parts["train"].images  # Decoding names it.
    with pytest.raises(InputError, match="not a regular file"):
        open_source(tmp_path / name)


@pytest.mark.parametrize("name", ["{i}.png", "IMG_{i}.png", "{split}_{i}.png", "3f{c}{i}a9.png"])
def test_names_without_classes_give_none(tmp_path, name):
    with pytest.raises(InputError, match="no class folders"):
        open_source(write(tmp_path, name, "DSC{i}.png" if "IMG" in name else name))


# Each case's files, and the classes of each reading that is offered.
REFUSED = {
    "two label columns": (
        ["images/{i}.png", {"labels.csv": table("", "images/{i}.png  {c}     {half}")}],
        [CLASSES, ["0", "1"]],
    ),
    "two titled columns": (
        ["{i}.png", {"t.csv": table("file,class,category", "{i}.png,{c},{half}")}],
        [CLASSES, ["0", "1"]],
    ),
    "two yes-or-no columns": (
        ["{i}.png", {"t.csv": table("file,sick,old", "{i}.png,{late},{half}").replace("False,1", "True,1")}],
        [["False", "True"], ["0", "1"]],
    ),
    "one-hot or a column": (
        ["{i}.png", {"t.csv": table("file,site,cat,dog,fox", "{i}.png,s{half},{hot}")}],
        [["s0", "s1"], CLASSES],
    ),
    "two image columns": (
        ["a{i}.png", "b{i}.png", {"t.csv": table("left,right,label", "a{i}.png,b{i}.png,{c}")}],
        [CLASSES, CLASSES, ["a", "b"]],
    ),
    "two split columns": (
        ["{i}.png", {"t.csv": table("file,label,a,is_valid", "{i}.png,{c},{split},{half}")}],
        [CLASSES] * 3,
    ),
    "a set that is no split": (
        ["{i}.png", {"t.csv": table("file,label,set", "{i}.png,{c},box {half}")}],
        [CLASSES],
    ),
    "two tables": (
        [
            "{i}.png",
            {
                "a, b.csv": table("file,label", "{i}.png,{c}"),
                "[c].csv": table("file,label", "{i}.png,{half}"),
            },
        ],
        [["0", "1"], CLASSES],
    ),
    "two tables of splits": (
        [
            "{i}.png",
            {
                "a.csv": table("file,label,split", "{i}.png,{c},{split}"),
                "b.csv": table("file,label,is_valid", "{i}.png,{c},{late}"),
            },
        ],
        [CLASSES] * 2,
    ),
    "two sizes of each image": (
        ["small/a{i}.png", "large/a{i}.png", {"t.csv": table("id,label", "a{i},{c}")}],
        [CLASSES, CLASSES, ["large", "small"]],
    ),
    "a table against the folders": (
        ["{c}/{i}.png", {"t.csv": table("file,label", "{c}/{i}.png,{c}").replace(",fox", ",dog")}],
        [["cat", "dog"], CLASSES],
    ),
    "an attribute beside the folders": (
        ["{c}/{i}.png", {"t.csv": table("file,camera", "{c}/{i}.png,{half}")}],
        [["0", "1"], CLASSES],
    ),
    "parallel trees": (["colour/{c}/{i}.png", "grey/{c}/{i}.png"], [CLASSES] * 3 + [["colour", "grey"]]),
    "a split among classes": (["{c}/{i}.png", "test/{i}.png"], [CLASSES, [*CLASSES, "test"]]),
    "no label among classes": (["{c}/{i}.png", "nan/{i}.png"], [CLASSES, [*CLASSES, "nan"]]),
    "masks among classes": (["{c}/{i}.png", "masks/{i}.png"], [CLASSES, [*CLASSES, "masks"]]),
    "batches": (["batch1/{c}_{i}.png", "batch2/{c}_{i}.png"], [CLASSES] * 3 + [["batch1", "batch2"]]),
    "two training folders": (
        ["train/{c}/{i}.png", "train_aug/{c}/{i}.png", "test/{c}/{i}.png"],
        [CLASSES] * 2,
    ),
    "more beside the splits": (
        ["train/{c}/{i}.png", "test/{c}/{i}.png", "my extra/{half}/{i}.png"],
        [CLASSES, ["0", "1"]],
    ),
    "two doubts at once": (
        ["{i}.png", {"t.csv": table("file,class,category,a,is_valid", "{i}.png,{c},{half},{split},{half}")}],
        [CLASSES, ["0", "1"]] * 3,
    ),
    "three tables": (
        ["{i}.png", {f"{name}.csv": table("file,label", "{i}.png," + name + "{half}") for name in "abc"}],
        [["a0", "a1"], ["c0", "c1"], ["b0", "b1"]],
    ),
    "a repository": (
        [
            "src/data/images/{i}.png",
            {"doc/images/plan.png": "", "src/data/t.csv": table("", "images/{i}.png {c} {half}")},
        ],
        [CLASSES, ["0", "1"]],
    ),
    "one-hot or a number": (
        ["{i}.png", {"t.csv": table("file,grade,cat,dog,fox", "{i}.png,{half}0,{hot}")}],
        [["00", "10"], CLASSES],
    ),
    "folds": (
        [
            "{c}/{i}.png",
            {
                f"lists/{split}{fold}.txt": table("", "{c}/{i}.png", range((fold + side) % 2, 12, 2))
                for fold in (1, 2)
                for side, split in enumerate(("train", "test"))
            },
        ],
        [CLASSES] * 2,
    ),
    "a broken table beside names": (
        ["images/{c}_{i}.png", {"list.txt": table("image label\n#1 comment", "{c}_{i} {k}")}],
        [CLASSES],
    ),
    "numbered parts": (["skin_images_part_{half}/{i}.png"], [["skin_images_part_0", "skin_images_part_1"]]),
    "trees of different depths": (["a/{c}/{i}.png", "b/x/{c}/{i}.png"], [CLASSES] * 3 + [["a", "b"]]),
    "another tree inside": (["{c}/{i}.png", "more/{c}/new{i}.png"], [CLASSES] * 2),
}


@pytest.mark.parametrize("case", REFUSED)
def test_each_plausible_reading_gets_a_command_that_works(tmp_path, case):
    items, readings = REFUSED[case]
    sources = offered(write(tmp_path / "my data", *items)).values()
    assert [source.classes for source in sources] == readings
    contents = {(*s.classes, *((name, *part.images) for name, part in s.parts.items())) for s in sources}
    assert len(contents) == len(readings)


def test_a_reading_with_a_fault_of_its_own_is_named_without_a_command(tmp_path):
    write(tmp_path, "{i}.png", {"t.csv": table("file,class,category", "{i}.png,{c},{half}") + "0.png,dog,0"})
    with pytest.raises(InputError, match=r"'class': not as it stands.*line 14"):
        open_source(tmp_path)
    assert [source.classes for source in offered(tmp_path).values()] == [["0", "1"]]


def test_trees_that_are_read_as_one_keep_their_splits(tmp_path):
    write(tmp_path, "a/train/{c}/{i}.png", "a/test/{c}/{i}.png", "b/x_train/{c}/{i}.png", "b/x_pred/{i}.png")
    assert sizes(open_source(tmp_path, labels="subfolders")) == {"train": 24, "test": 12}


def test_a_given_table_gets_commands_too(tmp_path):
    write(tmp_path, *REFUSED["two sizes of each image"][0])
    folders = [source.parts["train"].images[0].parent.name for source in offered(tmp_path / "t.csv").values()]
    assert folders == ["large", "small"]


@pytest.mark.parametrize("row", ["images/{i}.png,{c}", "{i},{c}"])
def test_a_moved_folder_gets_a_short_message_and_an_option(tmp_path, row):
    write(tmp_path, "elsewhere/{i}.png", {"tables/t.csv": table("path,label", row, range(2000))})
    with pytest.raises(InputError, match=r"None of the 2,000 images.*--images FOLDER") as refusal:
        open_source(tmp_path / "tables/t.csv")
    assert str(refusal.value).count("\n") < 5
    write(tmp_path, {"tables/t.csv": table("path,label", row)})
    assert sizes(open_source(tmp_path / "tables/t.csv", images=str(tmp_path / "elsewhere"))) == ALL


def test_a_missing_file_is_not_replaced_by_its_namesake(tmp_path):
    write(
        tmp_path,
        {
            "cat/0.png": "",
            "dog/1.png": "",
            "dog/2.png": "",
            "t.csv": "path,label\ncat/0.png,cat\ndog/1.png,dog\nfox/2.png,fox",
        },
    )
    assert open_source(tmp_path / "t.csv").parts["train"].images[-1] == tmp_path / "fox/2.png"


def test_a_table_in_a_download_names_nothing_outside_it(tmp_path):
    secret = write(tmp_path, {"secret.png": ""}) / "secret.png"
    root = write(tmp_path / "data", "{i}.png", {"t.csv": NOTES + f"../secret.png,cat\n{secret},cat"})
    assert all(file.resolve().is_relative_to(root) for file in open_source(root).parts["train"].images)


def test_a_first_row_whose_image_is_missing_is_no_header(tmp_path):
    write(tmp_path, "{i}.png", {"t.csv": "gone,cat\n" + table("", "{i}.png,{c}")})
    for data in (tmp_path, tmp_path / "t.csv"):
        assert tmp_path / "gone" in open_source(data).parts["train"].images


def test_groups_come_from_a_table_beside_the_folders(tmp_path):
    source = open_source(
        write(tmp_path, "{c}/{i}.png", {"t.csv": table("file,Patient ID", "{i}.png,p{half}", range(11))})
    )
    part = source.parts["train"]
    assert Counter(part.groups.tolist()) == {"p0": 6, "p1": 5, "fox/11.png": 1}
    assert all(int(file.stem) % 2 == 0 for file in np.array(part.images)[part.groups == "p0"])
    write(tmp_path, {"t.csv": table("file,label,group", "{i}.png,{c},pets")})
    assert open_source(tmp_path / "t.csv").parts["train"].groups is None


@pytest.mark.parametrize("option", ["labels", "images", "split_column", "exclude", "group"])
def test_an_option_that_does_nothing_is_refused(tmp_path, option):
    write(tmp_path, "{i}.png", {"t.csv": NOTES})
    for data in (tmp_path, tmp_path / "t.csv", "digits"):
        with pytest.raises(InputError, match=r"nothing|only to"):
            open_source(data, **{option: "nothing"})


def test_patterns_exclude_files_and_folders(tmp_path):
    write(tmp_path, "{c}/{i}.png", "{c}/{i}_thumb.png", "{c}/old/{i}.png", "misc/{i}.png")
    assert sizes(open_source(tmp_path, exclude="*_thumb.png, old,./misc")) == ALL


@pytest.mark.parametrize(
    "names",
    [
        ("X_train", "y_train", "X_test", "Y_test"),
        ("x_train", "y_train", "x_valid", "y_valid"),
        ("train_images", "train_labels", "testX", "testY"),
        ("x", "y", "xtest", "ytest"),
    ],
)
def test_an_npz_file_has_its_splits_under_other_names(tmp_path, names):
    arrays = [np.zeros((4, 8, 8), np.uint8), np.arange(4) % 2, np.zeros((2, 8, 8), np.uint8), np.arange(2)]
    np.savez(tmp_path / "d.npz", **dict(zip(names, arrays, strict=True)), notes=np.zeros(1))
    source = open_source(tmp_path / "d.npz")
    held = "val" if "x_valid" in names else "test"
    assert {name: len(part.images) for name, part in source.parts.items()} == {"train": 4, held: 2}
    assert "not used: notes" in source.reading


def test_images_are_known_by_their_suffix_or_their_first_bytes(tmp_path):
    write(tmp_path, dict.fromkeys(["a.MPO", "b.jfif", "c.HEIC", "LICENSE", "notes.txt"], "text"))
    for name, kind in (("d", "JPEG"), ("e", "PNG"), ("f.0012", "TIFF"), ("g", "WEBP")):
        Image.new("RGB", (4, 4)).save(tmp_path / name, kind)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
    images, others = ([file.name for file in files if file.name != "pipe"] for files in list_images(tmp_path))
    assert (images, others) == (
        ["a.MPO", "b.jfif", "c.HEIC", "d", "e", "f.0012", "g"],
        ["LICENSE", "notes.txt"],
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [("{c}/{i}.dcm", "DICOM"), ("{c}/1.2.840.{i}", "DICOM"), ("data/{i}.parquet", "parquet")],
)
def test_other_formats_get_their_real_cause(tmp_path, name, cause):
    write(tmp_path, dict.fromkeys(expand(name), "" if "parquet" in name else "\0" * 128 + "DICM"))
    for read in (open_source, list_images):
        with pytest.raises(InputError, match=cause):
            read(tmp_path)


@pytest.mark.parametrize("case", ["a wrapper", "bare ids", "a table for one split"])
def test_each_folder_is_listed_once(tmp_path, monkeypatch, case):
    write(tmp_path, *READ[case][0])
    listed = Counter()
    for name in ("scandir", "listdir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: listed.update([Path(path)]) or real(path))
    open_source(tmp_path)
    assert set(listed.values()) == {1}
