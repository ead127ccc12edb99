"""Proofs from a model's weights: bounds on its norms, and radii within which its labels hold."""

from orthokit.certificates._bounds import lipschitz_bound, norm_bound
from orthokit.certificates._certify import CertifiedModel, certify
from orthokit.certificates._loss import CertifiedLoss
