"""Plots, each a function that returns a matplotlib figure, and the offline page that holds them."""

from orthokit.report._class_plots import (
    map_rows,
    plot_class_accuracy,
    plot_code_correlations,
    plot_confusion,
    plot_latent_map,
    plot_margins,
    plot_mean_latents,
)
from orthokit.report._figures import png
from orthokit.report._inspection import Inspection, Samples, inspect_model, short_origin
from orthokit.report._page import Picture, Section, write_page
from orthokit.report._plots import plot_curves, plot_differences, plot_lines, plot_redundancy, plot_spectra
from orthokit.report._sections import class_sections, latent_sections

__all__ = [
    "Inspection",
    "Picture",
    "Samples",
    "Section",
    "class_sections",
    "inspect_model",
    "latent_sections",
    "map_rows",
    "plot_class_accuracy",
    "plot_code_correlations",
    "plot_confusion",
    "plot_curves",
    "plot_differences",
    "plot_latent_map",
    "plot_lines",
    "plot_margins",
    "plot_mean_latents",
    "plot_redundancy",
    "plot_spectra",
    "png",
    "short_origin",
    "write_page",
]
# Shared with the packages above this one, and no part of the public interface.
_INTERNAL = (
    "Picture",
    "Samples",
    "Section",
    "class_sections",
    "inspect_model",
    "latent_sections",
    "map_rows",
    "png",
    "short_origin",
    "write_page",
)
