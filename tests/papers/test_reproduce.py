from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import orthokit as ok
from orthokit.cli import main
from orthokit.papers import _study
from orthokit.papers._inpainting import psnr
from orthokit.papers._sup_walsh_models import MODELS, papers_model
from orthokit.papers.catalogue import EXPERIMENTS


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_runs_offline_with_a_control_and_is_not_run_twice(name, tmp_path):
    with mock.patch("socket.socket.connect", side_effect=AssertionError):
        result = ok.reproduce(name, "smoke", out=tmp_path, progress=False)
    assert any("control" in row[1] or row[1] == "noise" for row in result.table.rows)
    assert not any("diverged" in row for row in result.table.rows)
    assert "Departure" in (result.path / "results.md").read_text()
    assert any("Verdict" in note for note in result.notes) == name.endswith(
        ("accuracy", "retrieval", "inpainting")
    )
    assert list(result.path.glob("*.png"))
    cache = (result.path / "runs.jsonl").read_bytes()
    assert ok.reproduce(name, "smoke", out=tmp_path, progress=False).table == result.table
    assert (result.path / "runs.jsonl").read_bytes() == cache


def test_the_command_lists_them_and_takes_any_folder(tmp_path, write_folder, capsys):
    main(["reproduce"])
    assert set(EXPERIMENTS) <= set(capsys.readouterr().out.split())
    folder = write_folder(tmp_path / "mine", {"a": 0, "b": 1, "c": 2, "d": 3})
    for name, row in (("ocnn-accuracy", "100% of images"), ("ocnn-retrieval", "2 unseen classes")):
        main(
            [
                "reproduce",
                name,
                "--scale",
                "smoke",
                "--seeds",
                "2",
                "--out",
                str(tmp_path),
                "--data",
                f"images={folder}",
            ]
        )
        assert row in capsys.readouterr().out


def test_dissection_reads_a_folder_of_concept_masks(tmp_path, write_folder):
    write_folder(tmp_path, {"images": 0}, count=3)
    (tmp_path / "masks/ring").mkdir(parents=True)
    Image.new("1", (30, 20), 1).save(tmp_path / "masks/ring/1.png")
    with mock.patch("orthokit.analysis.dissect", side_effect=ok.analysis.dissect) as dissect:
        ok.reproduce("ocnn-dissection", "smoke", data={"concepts": tmp_path}, out=tmp_path, progress=False)
    assert dissect.call_args.args[2][1].float().mean((1, 2, 3)).tolist() == [0, 1, 0]


def test_a_set_that_cannot_be_had_is_listed_as_not_measured(tmp_path):
    def source(study, name):
        if name == "svhn":
            raise ok.InputError("Could not download")
        return original(study, name)

    original = _study.Study.source
    with mock.patch.object(_study.Study, "source", source):
        result = ok.reproduce("ocl-accuracy", "smoke", only=["mnist", "svhn"], out=tmp_path, progress=False)
    assert {row[0] for row in result.table.rows} == {"mnist"}
    assert "Not measured: svhn" in repr(result)


@pytest.mark.parametrize("name", MODELS)
def test_each_of_sup_walshs_models_takes_its_input(name):
    with torch.device("meta"):
        output = papers_model(name, 7).eval()(torch.zeros(2, 1, 64, 64))
    assert getattr(output, "logits", output).shape == (2, 7)


def test_psnr_counts_only_the_chosen_pixels():
    image = torch.tensor([[[0.1, 0.9]]])
    assert psnr(image, 0 * image, torch.tensor([[True, False]])) == pytest.approx(20 * np.log10(1 / 0.1))


def test_ones_own_images_are_refused_where_they_would_go_unread(tmp_path):
    with pytest.raises(ok.InputError, match="ocnn-inpainting reads: photos"):
        ok.reproduce("ocnn-inpainting", "smoke", data={"images": tmp_path}, out=tmp_path)
