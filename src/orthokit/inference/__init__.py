"""A trained model in use: its file, its preprocessing, its predictions and its export."""

from orthokit.inference._classifier import Classifier, evaluate, export, load, predict
from orthokit.inference._evaluation import Evaluation, class_weights
from orthokit.inference._inputs import export_input
from orthokit.inference._model_file import ModelFile, check_probe, load_weights_, probe_of, read_model
from orthokit.inference._prediction import Prediction
from orthokit.inference._run_files import (
    CHECKPOINT,
    FEATURES,
    HISTORY,
    METRICS,
    MODEL,
    PREDICTIONS,
    REPORT,
    SEEN,
    model_path,
    read_seen,
)
from orthokit.inference._scorer import (
    Loader,
    Scorer,
    Scores,
    inference_batch_size,
    place_,
    with_heads,
)
from orthokit.inference._tensor_file import read_tensors, tensor_bytes
