"""Proofs from a model's weights: bounds on its norms, and radii within which its labels hold."""

from orthokit.certificates._bounds import lipschitz_bound, norm_bound
from orthokit.certificates._certify import Certifier, certify
from orthokit.certificates._trace import exact_evaluation

__all__ = ["Certifier", "certify", "exact_evaluation", "lipschitz_bound", "norm_bound"]
