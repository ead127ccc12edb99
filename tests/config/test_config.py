from unittest import mock

import pytest

import orthokit as ok
from orthokit.cli import main

CLEAN = 'head = "code"\nbeta = 0.5\nbatch_size = 16\nflip = true\nout = "runs/café"\n'
WANTED = {"head": "code", "beta": 0.5, "batch_size": 16, "flip": True}


def options_of(*arguments):
    with mock.patch("orthokit.train", side_effect=SystemExit) as train, pytest.raises(SystemExit):
        main(["train", "digits", *map(str, arguments)])
    return ok.Options.from_keywords({k: v for k, v in train.call_args.kwargs.items() if k != "callbacks"})


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# Mine\n[train]\n" + CLEAN.replace("_", "-"),
        CLEAN.replace('"', "'").strip(),
    ],
)
def test_a_config_as_editors_save_it_gives_the_same_options(tmp_path, text):
    (path := tmp_path / "run.toml").write_bytes(text.encode())
    for options in (options_of("--config", path), ok.Options.from_keywords({"config": path})):
        assert options.changed() | {"out": str(options.out)} == WANTED | {"out": "runs/café"}


def test_flags_win_over_the_config_even_at_their_defaults(tmp_path):
    (path := tmp_path / "run.toml").write_text("seed = 5\nbalance = true\nepochs = 2")
    assert options_of("--seed", 0, "--config", path, "--no-balance").changed() == {"epochs": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"epoch = 3", "no option 'epoch' in .* Try epochs"),
        (b'flip = "false"', "flip in .* must be true or false"),
        (b"epochs = true", "whole number"),
        (b"rate = 0,1", "not valid TOML.*line 1"),
        (b"batch_size = 2\nbatch-size = 4", "twice"),
        ("epochs = 3".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(ok.InputError, match=message):
        ok.train("digits", config=tmp_path / "run.toml")
