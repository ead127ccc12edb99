"""A trained model in use: its file, its preprocessing, its predictions and its export."""

from orthokit.inference._classifier import Classifier, Prediction, evaluate, export, load, predict
from orthokit.inference._evaluation import Evaluation
from orthokit.inference._model_file import model_bytes, read_model
from orthokit.inference._run_files import CHECKPOINT, HISTORY, METRICS, MODEL, REPORT, SEEN, seen_images
from orthokit.inference._scorer import Loader, Scorer, inference_batch_size
