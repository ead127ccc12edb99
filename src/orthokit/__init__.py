"""Orthogonality for PyTorch models: class codes, layer penalties and initialisers.

Names are imported on first use, so that you wait only for the parts that you call.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
