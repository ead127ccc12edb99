"""``train`` and ``update``, and the run folder with its summary and report."""

from orthokit.runs._folder import Run, claim
from orthokit.runs._summary import summary, warnings
from orthokit.runs._train import train, train_source
from orthokit.runs._update import update
