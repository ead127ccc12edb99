"""Optimisers."""

from orthokit.optim._groups import parameter_groups
from orthokit.optim._muon import Muon
