"""``train``, and the run folder with its summary and report."""

from orthokit.runs._folder import claim
from orthokit.runs._summary import summary, warnings
from orthokit.runs._train import Run, train, train_source
