"""Optimisers."""

from orthokit.optim._muon import Muon
