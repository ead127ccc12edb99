"""The one training loop, its step, its checkpoints and its evaluation."""

from orthokit.training._checkpoint import Checkpointer, read_checkpoint
from orthokit.training._evaluate import calibrate_, evaluate
from orthokit.training._fit import TrainResult, run_experiment, train_model
from orthokit.training._plan import Plan, make_plan
