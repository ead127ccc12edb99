"""Measurements of a model and of its latents."""

from orthokit.analysis._separation import Separation, class_separation

__all__ = ["Separation", "class_separation"]
