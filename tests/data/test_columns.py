"""Which columns give the groups and the classes, and what the summary says of the others."""

import numpy as np
import pytest
from PIL import Image

import orthokit as ok
from orthokit import InputError
from orthokit.data import open_source
from orthokit.data.readers.tables import Locator

ROWS = range(36)
LABELS = ["cat", "dog", "fox"] * 12
PATIENTS = [f"p{i // 3}" for i in ROWS]
ARMS = ["A", "B"] * 18


def write(root, columns, *, pictures=False):
    """Write images/n0.png and so on, and a table of their bare names and these columns."""
    (root / "images").mkdir(parents=True, exist_ok=True)
    for i in ROWS:
        if pictures:
            pixels = np.random.default_rng(i).integers(256, size=(16, 16), dtype=np.uint8)
            Image.fromarray(pixels).save(root / f"images/n{i}.png")
        else:
            (root / f"images/n{i}.png").touch()
    columns = {"image": [f"n{i}" for i in ROWS]} | columns
    rows = [columns, *zip(*columns.values(), strict=True)]
    (root / "t.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return root


def groups(source):
    """Return each image's group, in the table's order."""
    part = source.parts["train"]
    if part.groups is None:
        return None
    found = {file.stem: group for file, group in zip(part.images, part.groups.tolist(), strict=True)}
    return [found[f"n{i}"] for i in ROWS]


def train(data, out, **options):
    quick = {"size": 16, "pretrained": False, "epochs": 1, "report": False, "width": 0.125}
    return ok.train(data, out=out, **quick, **options)


@pytest.mark.parametrize(
    "title",
    ["Patient No.", "patient_name", "PATIENTID", "Case", "MRN", "lesion_id", "anon_subject_id", "ID patient"],
)
def test_a_group_is_known_by_the_words_of_its_title(tmp_path, title):
    write(tmp_path, {title: PATIENTS, "Diagnosis": LABELS})
    for data in (tmp_path, tmp_path / "t.csv"):
        assert groups(open_source(data)) == PATIENTS
    assert groups(source := open_source(tmp_path, group="none")) is None
    assert "group" not in source.reading


@pytest.mark.parametrize(
    ("title", "values"),
    [
        ("patient_age", [20 + i // 3 for i in ROWS]),
        ("dose", [i // 3 + 0.5 for i in ROWS]),
        ("age_group", ARMS),
        ("lesion", ARMS),
        ("note", list(ROWS)),
    ],
)
def test_other_columns_are_no_groups(tmp_path, title, values):
    source = open_source(write(tmp_path, {title: values, "label": LABELS}))
    assert groups(source) is None
    assert title not in source.reading


def test_a_title_that_could_be_a_group_may_hold_the_classes(tmp_path):
    assert open_source(write(tmp_path, {"lesion": LABELS})).classes == ["cat", "dog", "fox"]


def test_ids_under_another_title_are_named_with_the_option(tmp_path):
    write(tmp_path, {"Wafer lot": PATIENTS, "label": LABELS})
    assert groups(source := open_source(tmp_path)) is None
    assert "--group 'Wafer lot'" in source.reading
    assert groups(open_source(tmp_path, group="Wafer lot")) == PATIENTS


@pytest.mark.parametrize(
    "other", [{"group": ARMS}, {"lesion_id": [f"{p}-{i % 3 // 2}" for i, p in enumerate(PATIENTS)]}]
)
def test_the_patient_wins_over_a_study_arm_and_a_lesion(tmp_path, other):
    source = open_source(write(tmp_path, other | {"patient_id": PATIENTS, "label": LABELS}))
    assert groups(source) == PATIENTS
    assert "--group" not in source.reading


def test_too_few_groups_name_their_column(tmp_path):
    data = write(tmp_path / "data", {"group": ARMS, "label": LABELS}, pictures=True)
    with pytest.raises(InputError, match=r"too few images.*column 'group'.*--group none"):
        train(data, tmp_path / "run")
    train(data, tmp_path / "run", group="none")
    assert ok.evaluate(tmp_path / "run", data, group="none")["images"] > 0


def test_merged_cells_are_refused_and_other_blanks_are_counted(tmp_path):
    write(tmp_path, {"patient": ["" if i % 3 else PATIENTS[i] for i in ROWS], "label": LABELS})
    for data in (tmp_path, tmp_path / "t.csv"):
        with pytest.raises(
            InputError, match=r"(?s)'patient'.*merged cells.*fill each value down.*--group none"
        ):
            open_source(data)
    write(tmp_path, {"patient": ["" if i % 9 == 1 else PATIENTS[i] for i in ROWS], "label": LABELS})
    assert "no group, which may go to any split: 4" in open_source(tmp_path).reading


def test_a_rival_for_the_classes_is_named_or_stops_the_run(tmp_path):
    source = open_source(write(tmp_path, {"diagnosis": LABELS, "category": ARMS}))
    assert source.classes == ["A", "B"]
    assert "--labels diagnosis" in source.reading
    with pytest.raises(InputError, match=r"(?s)--labels diagnosis\n.*--labels category_id"):
        open_source(write(tmp_path, {"diagnosis": LABELS, "category_id": [0, 1] * 18}))
    source = open_source(write(tmp_path, {"diagnosis": LABELS, "category_id": [0, 1, 2] * 12}))
    assert "--labels" not in source.reading


def test_minus_one_is_no_label_only_if_it_fills_a_split_alone(tmp_path):
    splits = ["train"] * 30 + ["test"] * 6
    write(tmp_path, {"label": [0, 1] * 15 + [-1] * 6, "split": splits})
    for data in (tmp_path, tmp_path / "t.csv"):
        source = open_source(data)
        assert (source.classes, list(source.parts), len(source.skipped)) == (["0", "1"], ["train"], 6)
    source = open_source(write(tmp_path, {"label": [-1, 1] * 15 + [-1] * 6, "split": splits}))
    assert (source.classes, len(source.parts["test"].images)) == (["-1", "1"], 6)


@pytest.mark.parametrize("folders", [("batch1", "batch2"), ("images",)])
def test_a_workbook_is_to_be_saved_as_csv(tmp_path, folders):
    for folder in folders:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "1.png").touch()
    (tmp_path / "labels.xlsx").touch()
    for data in (tmp_path, tmp_path / "labels.xlsx"):
        with pytest.raises(InputError, match=r"labels\.xlsx.*CSV UTF-8"):
            open_source(data)


def test_a_missing_image_is_unreadable_and_a_moved_folder_is_named(tmp_path):
    data = write(tmp_path / "data", {"label": LABELS}, pictures=True)
    (data / "images/n7.png").unlink()
    with pytest.raises(InputError, match=r"(?s)images.n7.*--skip-unreadable|--skip-unreadable.*images.n7"):
        train(data, tmp_path / "run")
    train(data, tmp_path / "run", skip_unreadable=True)
    (data / "images").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"None of the 36 images.*--images FOLDER"):
        open_source(data / "t.csv")


def test_names_that_every_class_folder_has_cost_no_more_for_more_classes(tmp_path, monkeypatch):
    def handled(classes):
        rows = [(f"{i}.png", f"c{k}") for k in range(classes) for i in range(400 // classes)]
        for name, label in rows:
            (tmp_path / f"{classes}/{label}").mkdir(parents=True, exist_ok=True)
            (tmp_path / f"{classes}/{label}/{name}").touch()
        (table := tmp_path / f"{classes}/t.csv").write_text(
            "\n".join(map(",".join, [("file", "label"), *rows]))
        )
        counts.clear()
        source = open_source(table)
        part = source.parts["train"]
        assert [file.parent.name for file in part.images] == [source.classes[k] for k in part.labels]
        assert len(set(part.images)) == 400
        return sum(counts)

    counts, narrow = [], Locator.narrow
    monkeypatch.setattr(
        Locator, "narrow", lambda self, files, *rest: counts.append(len(files)) or narrow(self, files, *rest)
    )
    assert handled(2) == handled(40) == 400
