"""The docs' examples run, their links lead somewhere, and the generated pages are current."""

import collections
import functools
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import orthokit as ok
from orthokit.cli import main
from orthokit.cli._commands import app
from orthokit.init._sup_walsh import sup_walsh_

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These download or take minutes, so only their arguments are checked. Other tests run them on small inputs.
SLOW = re.compile("compare|reproduce|resnet|torchrun")
by_page = functools.partial(pytest.mark.parametrize, "page", ids=lambda page: page.name)


@pytest.mark.usefixtures("brief_sup_walsh")
@by_page([page for page in PAGES if re.search("```(python|sh)", page.read_text("utf-8"))])
def test_the_examples_run(page, tmp_path, monkeypatch, write_folder, digits):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("orthokit.config.resolve._SWIFT_WIDTHS", collections.defaultdict(lambda: 0.06))
    for skip, name in enumerate(("photos", "new-photos", "more-photos")):
        write_folder(tmp_path / name, {"cat": 0, "dog": 1}, skip=20 * skip)
    Image.new("RGB", (20, 20)).save("a.jpg")
    pooled = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 10)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), *pooled)
    x, y = (part[:100] for part in digits)
    names = {
        "ok": ok,
        "torch": torch,
        "criterion": nn.CrossEntropyLoss(),
        "model": model,
        "x": x,
        "y": y,
        "loader": DataLoader(TensorDataset(x, y), 50),
    }
    for language, block in re.findall(r"```(python|sh|toml)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(block, names)
        elif language == "toml":
            Path("run.toml").write_text(block)
        for line in (
            re.findall(r"^(?:torchrun .*)?orthokit .*", block, re.MULTILINE) if language == "sh" else ()
        ):
            arguments = shlex.split(line.partition("orthokit ")[2].partition(" > ")[0], comments=True)
            app.parse_args(arguments, exit_on_error=False) if SLOW.search(line) else main(arguments)


@by_page(PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\[[^]]*[a-z`]\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings
        ]


def test_the_generated_pages_are_current(monkeypatch):
    monkeypatch.setattr(ok.init, "sup_walsh_", sup_walsh_)
    for page, write in runpy.run_path(str(ROOT / "docs/generate.py"))["PAGES"].items():
        assert (ROOT / "docs" / page).read_text("utf-8") == write(), "Run python docs/generate.py"


def test_the_readmes_picture_is_drawn_from_the_docs_tables():
    lead, readme = runpy.run_path(str(ROOT / "docs/lead.py")), (ROOT / "README.md").read_text("utf-8")
    assert f"{lead['certified']()['orthokit']}%" in readme
    constraint = next(ratios for job, ratios in lead["ratios"]().items() if job.startswith("Keep"))
    assert f"{min(constraint):.1f} to {max(constraint):.1f} times cheaper" in readme
    assert len(lead["draw"]().axes) == 2
