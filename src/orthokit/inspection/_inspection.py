"""A look inside a model: a table of its layers, and with data, what it makes of that."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orthokit import analysis
from orthokit._core.errors import InputError
from orthokit._core.files import new_file
from orthokit._core.isolation import observing
from orthokit._core.tables import Table
from orthokit.analysis import LayerSummary, Survey
from orthokit.certificates import lipschitz_bound
from orthokit.operators import CONVOLUTIONS, run, with_guessed_example
from orthokit.report import (
    Picture,
    Section,
    class_sections,
    latent_sections,
    layer_title,
    plot_margins,
    plot_mean_latents,
    plot_redundancy,
    plot_spectra,
    render,
    short_origin,
    write_page,
)

_FIGURES = {
    "norm": "Norm",
    "condition": "Condition",
    "stable_rank": "Stable rank",
    "orthogonality_error": "Orth. error",
    "filter_similarity": "Similarity",
}
_LEGEND = (
    "The norm is a layer's largest singular value. An orthogonal layer has a norm, a condition "
    "number and a stable rank of 1, and an orthogonality error of 0. Similarity is the mean absolute cosine "
    "between filters."
)
_USEFUL_BOUND = 1000
_SUSPECTS, _SUSPECTS_PRINTED = 24, 5
_REDUNDANCY_ENTRIES, _REDUNDANCY_CHANNELS = 2**17, 32


@dataclass(frozen=True)
class Samples:
    """Labelled inputs for a model, and what a page may say of them."""

    data: tuple[Tensor, Tensor] | Iterable[Any]
    classes: Sequence[str] | None = None
    origins: Sequence[Any] | None = None
    """Each sample's file, or its position in the data that the user knows."""
    pixels: Callable[[Tensor], Tensor] | None = None
    """Reads the images at some positions, which saves a second pass over the data."""


@dataclass(frozen=True, repr=False)
class Inspection:
    """The result of :func:`orthokit.inspect`. It prints as a table, shows in a notebook and saves as HTML.

    Attributes:
        layers: A :class:`orthokit.analysis.LayerSummary` for each layer.
        survey: With data, an :class:`orthokit.analysis.Survey`.
        redundancy: With data, some layers' :func:`orthokit.analysis.channel_correlations`.
        lipschitz_bound: The whole model's, or the reason why it has none.
        against: The inspection of a second model, shown beside this one.
    """

    name: str
    layers: list[LayerSummary]
    survey: Survey | None = None
    redundancy: dict[str, Tensor] = field(default_factory=dict)
    classes: Sequence[str] = ()
    origins: Sequence[Any] = ()
    pictures: dict[int, Tensor] = field(default_factory=dict)
    against: "Inspection | None" = None
    lipschitz_bound: float | str | None = None

    def suspects(self, count: int = 20) -> list[tuple[Any, str, str]]:
        """Return the origin, the label and the predicted class of the samples furthest from their label."""
        if (found := self.survey) is None:
            return []
        rows = found.suspects(count).tolist()
        return [
            (self.origins[i], self.classes[int(found.labels[i])], self.classes[int(found.predicted[i])])
            for i in rows
        ]

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """Write one offline HTML page."""
        path, models = new_file(path, overwrite=overwrite), self._models()
        spectra = plot_spectra({one.name: one.layers for one in models})
        sections = [
            *self._table_sections(),
            Section("Spectra", ["An orthogonal layer's is flat."], [spectra]),
        ]
        for one in models:
            sections += one._data_sections(f"{one.name}: " if len(models) > 1 else "")
        title = "orthokit inspect " + " and ".join(one.name for one in models)
        write_page(path, title, " ".join(one._verdict() for one in models), sections)
        return path

    def __repr__(self) -> str:
        parts = [str(table) for section in self._table_sections() for table in section.tables]
        for one in self._models():
            rows = [tuple(map(str, row)) for row in one.suspects(_SUSPECTS_PRINTED)]
            if rows:
                parts.append(
                    str(Table((f"Furthest from its label in {one.name}", "Label", "Predicted"), rows))
                )
        return "\n\n".join([*parts, *(one._verdict() for one in self._models())])

    def _repr_html_(self) -> str:
        return render("", "", self._table_sections(), "sections.html")

    def _models(self) -> list["Inspection"]:
        return [self, self.against] if self.against else [self]

    def _verdict(self) -> str:
        ranked = sorted(
            (layer.stable_rank, layer.name) for layer in self.layers if layer.stable_rank is not None
        )
        if not ranked:
            return f"{self.name} has no layer that can be measured."
        bound = self.lipschitz_bound or ""
        if isinstance(bound, float):
            loose = ", which is too large to certify anything" if bound > _USEFUL_BOUND else ""
            bound = f"Its Lipschitz bound is {bound:.4g}{loose}."
        return (
            f"{self.name} has a median stable rank of {ranked[len(ranked) // 2][0]:.2g}, "
            f"where orthogonal is 1. Its lowest is {ranked[0][0]:.2g}, in {layer_title(ranked[0][1])}. "
            f"{bound}"
        ).strip()

    def _table_sections(self) -> list[Section]:
        models = self._models()
        alike = len({tuple(layer.name for layer in one.layers) for one in models}) == 1
        tables = [_layer_table(group) for group in ([models] if alike else [[one] for one in models])]
        sections = [Section("Layers", [_LEGEND], tables=tables)]
        if findings := [one._findings() for one in models if one.survey]:
            rows = [(name, *(each.get(name, "") for each in findings)) for name in findings[0] | findings[-1]]
            sections.insert(
                0, Section("On the data", tables=[Table(("", *(one.name for one in models)), rows)])
            )
        return sections

    def _findings(self) -> dict[str, str]:
        found = self.survey
        assert found is not None
        figures = {
            "Samples": f"{len(found.labels):,}",
            "Accuracy": f"{(found.labels == found.predicted).double().mean():.2%}",
            "Mean decision margin": f"{found.margins.mean():.3f}",
        }
        if len(found.labels[found.rows].unique()) > 1:
            separation = found.separation()
            figures["Share of variance between classes"] = f"{separation.between_share:.3f}"
            figures["Mean cosine between centroids"] = f"{separation.centroid_cosine:.3f}"
        return figures | {
            f"Redundancy in {layer_title(name)}": f"{analysis.mean_off_diagonal(matrix):.3f}"
            for name, matrix in self.redundancy.items()
        }

    def _data_sections(self, prefix: str) -> list[Section]:
        if (found := self.survey) is None:
            return []
        pictures = [
            Picture(
                self.pictures.get(row), (f"Labelled {given}", f"Predicted {predicted}", short_origin(origin))
            )
            for row, (origin, given, predicted) in zip(
                found.suspects(_SUSPECTS).tolist(), self.suspects(_SUSPECTS), strict=True
            )
        ]
        what = (
            "furthest from their code"
            if found.codes is not None
            else "whose label the model finds least likely"
        )
        sections = [
            Section("Labels to check", [f"The samples {what}. Wrong labels gather here."], pictures=pictures),
            *class_sections(found.labels, found.predicted, self.classes),
            Section("Decision margins", figures=[plot_margins(found.margins)]),
            *latent_sections(found, self.classes),
            Section(
                "Mean latents", figures=[plot_mean_latents(found.mean_latents, found.codes, self.classes)]
            ),
        ]
        if self.redundancy:
            text = "Channels whose guided-backpropagation maps correlate respond to the same things."
            sections.append(Section("Redundancy", [text], [plot_redundancy(self.redundancy)]))
        return [replace(section, title=prefix + section.title) for section in sections]


def inspect_model(
    model: nn.Module, name: str, example: Any = None, samples: Samples | None = None, *, bound: bool = True
) -> Inspection:
    """Measure a model's layers, and with samples its latents too. Those then serve as the example."""
    if samples is None:
        return Inspection(
            name,
            analysis.summarise_layers(model, example),
            lipschitz_bound=_bound(model, example) if bound else None,
        )
    first: list[Tensor] = []

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for inputs, labels in analysis.batches_of(samples.data, model):
            first[:] = first or [inputs]
            yield inputs, labels

    found = analysis.survey(model, batches())
    inputs = first[0][: max(1, min(8, _REDUNDANCY_ENTRIES // first[0][0].numel()))]
    layers = analysis.summarise_layers(model, inputs if example is None else example)
    return Inspection(
        name,
        layers,
        found,
        _redundancy(model, layers, inputs),
        samples.classes or [str(index) for index in range(len(found.mean_latents))],
        range(len(found.labels)) if samples.origins is None else samples.origins,
        _pictures(samples, model, found),
        lipschitz_bound=_bound(model, inputs if example is None else example) if bound else None,
    )


def _bound(model: nn.Module, example: Any) -> float | str | None:
    try:
        if example is None:
            with observing(model):
                example = with_guessed_example(model, lambda guess: (run(model, guess), guess)[1])
        return lipschitz_bound(model, example)
    except InputError as error:
        return str(error)


def _redundancy(model: nn.Module, layers: list[LayerSummary], inputs: Tensor) -> dict[str, Tensor]:
    modules = dict(model.named_modules())
    names = [
        layer.name
        for layer in layers
        if isinstance(modules.get(layer.name), CONVOLUTIONS) and layer.shape[0] > 1 and not layer.skipped
    ]
    chosen = dict.fromkeys(names[(len(names) - 1) * third // 3] for third in (1, 2, 3)) if names else {}
    if not inputs.is_floating_point():
        return {}
    return {
        name: analysis.channel_correlations(model, name, inputs, channels=_REDUNDANCY_CHANNELS)
        for name in chosen
    }


def _pictures(samples: Samples, model: nn.Module, found: Survey) -> dict[int, Tensor]:
    """Read the data again for the suspects' images, unless it now comes in another order."""
    wanted, start = found.suspects(_SUSPECTS).tolist(), 0
    if samples.pixels is not None:
        return dict(zip(wanted, samples.pixels(torch.tensor(wanted)), strict=True))
    pictures: dict[int, Tensor] = {}
    for inputs, labels in analysis.batches_of(samples.data, model):
        same = torch.equal(labels.long(), found.labels[start : start + len(labels)])
        if not (same and inputs.ndim == 4 and inputs.shape[1] in (1, 3)):
            return {}
        rows = (row for row in wanted if start <= row < start + len(labels))
        pictures |= {
            row: inputs[row - start].movedim(0, -1).to("cpu", torch.float32, copy=True) for row in rows
        }
        start += len(labels)
    return pictures


def _layer_table(models: list[Inspection]) -> Table:
    """With two models, each cell has both figures."""

    def cell(layers: Sequence[LayerSummary], figure: str) -> str:
        values = (getattr(layer, figure) for layer in layers)
        return " / ".join(
            "–" if value is None else f"{value:,.0f}" if 1e3 <= value < 1e6 else f"{value:.3g}"
            for value in values
        )

    rows = []
    for layers in zip(*(one.layers for one in models), strict=True):
        first = layers[0]
        sizes = ("×".join(map(str, size)) for size in (first.shape, first.input_size))
        note = next((f"skipped: {layer.skipped}" for layer in layers if layer.skipped), "")
        rows.append((first.name, *sizes, *(cell(layers, figure) for figure in _FIGURES), note))
    return Table((" / ".join(one.name for one in models), "Weight", "Input", *_FIGURES.values(), ""), rows)
