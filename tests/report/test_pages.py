"""The pages, in a real browser."""

import os
import shutil

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import orthokit as ok

HOSTILE = [
    "<b id=planted>x</b>",
    "<script>document.title=1</script>",
    '"><img src=x onerror=alert(1)>',
    r"$\frac$",
    "_猫{{7*7}}",
]
QUICK = {"width": 0.125, "epochs": 2, "progress": False}


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def pages(tmp_path_factory, digits, brief_sup_walsh):
    folder, (images, labels) = tmp_path_factory.mktemp("pages"), digits
    names = np.array(HOSTILE)[labels[:200] % 5]
    names[::7] = HOSTILE[0]  # So that there are mistakes to show.
    data = images[:200], names
    comparison = ok.compare(data, out=folder / "compare", seeds=2, **QUICK | {"epochs": 1, "width": 0.03})
    run = ok.train(data, out=folder / "train", head="code", **QUICK)
    page = ok.inspect(run, data=data, against=comparison.best).save(folder / "inspect.html")
    return {"train": run.path / "report.html", "compare": comparison.path / "report.html", "inspect": page}


@pytest.mark.parametrize("kind", ["train", "compare", "inspect"])
def test_a_page_opens_offline_and_hostile_names_stay_text(browser, pages, kind):
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    for name in ("console", "pageerror", "dialog"):
        page.on(name, events.append)
    page.goto(pages[kind].as_uri())
    assert events == [pages[kind].as_uri()]
    assert page.title().startswith(f"orthokit {kind}")
    assert page.locator("script, #planted").count() == 0
    assert all(name in page.inner_text("body") for name in (HOSTILE[:1] if kind == "inspect" else HOSTILE))
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) > 5
    assert min(widths) > 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert str(pages[kind].parent) not in page.content()


@pytest.mark.parametrize("count", [2, 1623])
def test_plots_stay_legible_with_few_and_with_many_classes(count):
    classes, labels = [f"class {number}" for number in range(count)], torch.arange(5 * count) % count
    predicted = torch.where(torch.rand(len(labels)) < 0.3, (labels + 1) % count, labels)
    figures = [
        ok.report.plot_confusion(labels, predicted, classes),
        ok.report.plot_class_accuracy(labels, predicted, classes),
        ok.report.plot_latent_map(torch.randn(len(labels), 4), labels, classes),
        ok.report.plot_code_correlations(torch.randn(count, 8), classes),
        ok.report.plot_mean_latents(torch.randn(count, 8), None, classes),
    ]
    for figure in figures:
        assert isinstance(figure, Figure)
        assert max(len(axes.get_yticks()) for axes in figure.axes) <= 25
        assert all(len(legend.texts) <= 20 for legend in figure.legends)


def test_the_confusion_matrix_has_true_classes_down_its_side():
    (axes,) = ok.report.plot_confusion(
        torch.tensor([0, 0, 0, 1]), torch.tensor([1, 1, 0, 1]), ["a", "b"]
    ).axes
    assert {text.get_position(): text.get_text() for text in axes.texts} == {
        (0, 0): "1",
        (1, 0): "2",
        (1, 1): "1",
    }
