"""The one training loop, its step, its checkpoints and its evaluation. And the fit that needs no steps."""

from orthokit.training._checkpoint import Checkpointer, read_checkpoint
from orthokit.training._evaluate import calibrate, evaluate
from orthokit.training._fit import run_experiment, train_model
from orthokit.training._frozen import Earlier, fit_frozen
from orthokit.training._plan import Plan, make_plan
from orthokit.training._result import TrainResult
