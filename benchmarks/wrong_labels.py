"""Real label noise: CIFAR-10 with the labels that people gave it (CIFAR-10N).

--labels is an .npz file with an array for each set of labels, in the order of CIFAR-10's training images.
Settings are chosen on validation images whose labels are as noisy as the training ones, since a user has
no others. The test labels are clean.
"""

import dataclasses
import functools
from contextlib import nullcontext
from unittest import mock

import numpy as np
from protocol import SEEDS, Study, mean, paired, parser
from timing import hardware, header, row

from orthokit import analysis, heads
from orthokit.config.options import Options
from orthokit.data import Part, open_source
from orthokit.experiments import tune_and_repeat
from orthokit.training import make_plan, run_experiment

RECIPE = {"width": 0.25, "epochs": 5, "flip": True, "keep": "last", "progress": False}
ARMS = {
    "Label smoothing": [{"head": "linear", "label_smoothing": value} for value in (0.2, 0.6)],
    "Generalised cross-entropy": [{"head": "linear", "q": value} for value in (0.7, 0.4)],
    "Code head": [{"head": "code", "beta": value} for value in (1.0, 0.7)],
}
TOP = 500


def generalised_cross_entropy(q, scores, labels):
    """The loss (1 - p^q) / q of Zhang and Sabuncu, NeurIPS 2018."""
    logs = scores.float().log_softmax(1).gather(1, labels[:, None])
    return -(q * logs).expm1().mean() / q


def train(plan, wrong, q=None, **settings):
    """Return a run's figures, with the precision of the suspects that inspect would list."""
    plan, loss = plan.with_options(**settings), functools.partial(generalised_cross_entropy, q)
    with (
        mock.patch.object(type(heads.head_kind("linear")), "criterion", return_value=loss)
        if q
        else nullcontext()
    ):
        result = run_experiment(plan)
    wrong = wrong[plan.data.train.origins.astype(int)]
    suspects = wrong[
        analysis.survey(result.model, plan.loader(plan.data.train), keep=1).suspects(wrong.sum())
    ]
    return {
        "accuracy": 100 * result.metrics["test_accuracy"],
        "validation": 100 * result.metrics["validation_accuracy"],
        "top": 100 * suspects[:TOP].mean(),
        "all": 100 * suspects.mean(),
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--labels", required=True)
    arguments.add_argument("--sets", nargs="+", default=["worst"], help="arrays of --labels")
    arguments = arguments.parse_args()
    study, source = Study(arguments.log), open_source(*arguments.data)
    print(hardware())
    header(
        "Wrong labels",
        "Loss",
        "Setting",
        "Test accuracy",
        "Difference",
        f"Top {TOP} suspects",
        "As many as are wrong",
    )
    for name in arguments.sets:
        labels = np.load(arguments.labels)[name].astype(np.int64)
        wrong, parts = labels != source.training.labels, {"train": Part(source.training.images, labels)}
        plan = make_plan(
            dataclasses.replace(source, parts=source.parts | parts), Options(**RECIPE), study.world
        )

        def run(_, settings, seed, plan=plan, wrong=wrong):
            key = [plan.data.digest(), RECIPE, settings, seed]
            return study.cache.get(key, lambda: train(plan, wrong, seed=seed or 0, **settings))

        results = tune_and_repeat(ARMS, run, SEEDS)
        baseline = results["Label smoothing"].runs
        for arm, (settings, runs) in results.items():
            gap = "" if runs is baseline else paired(runs, baseline)
            figures = (f"{mean(runs, key):.1f}" for key in ("top", "all"))
            row(f"{wrong.mean():.0%}", arm, settings, f"{mean(runs):.2f}", gap, *figures)
        print(
            "Code head less generalised cross-entropy:",
            paired(results["Code head"].runs, results["Generalised cross-entropy"].runs),
        )


if __name__ == "__main__":
    main()
