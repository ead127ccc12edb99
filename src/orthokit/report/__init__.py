"""Plots, each a function that returns a matplotlib figure, and the offline page that holds them."""

import importlib

from orthokit.report._class_plots import map_rows as map_rows
from orthokit.report._class_plots import (
    plot_class_accuracy,
    plot_code_correlations,
    plot_confusion,
    plot_latent_map,
    plot_margins,
    plot_mean_latents,
)
from orthokit.report._figures import layer_title as layer_title
from orthokit.report._figures import png as png
from orthokit.report._page import Picture as Picture
from orthokit.report._page import Section as Section
from orthokit.report._page import render as render
from orthokit.report._page import short_origin as short_origin
from orthokit.report._page import write_page as write_page
from orthokit.report._plots import plot_curves, plot_differences, plot_lines, plot_redundancy, plot_spectra
from orthokit.report._sections import certified_section as certified_section
from orthokit.report._sections import class_sections as class_sections
from orthokit.report._sections import latent_sections as latent_sections
from orthokit.report._sections import threshold_section as threshold_section


def __getattr__(name: str) -> object:
    if name == "Inspection":  # It is public here, and built on these plots.
        return importlib.import_module("orthokit.inspection").Inspection
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# Other names above are shared with higher packages, and are not public.
__all__ = [
    "Inspection",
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
]
