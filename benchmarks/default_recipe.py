"""The untouched defaults, beside tuned SGD on the same network for the same time.

Each of --data is a set, perhaps followed by options, as in omniglot,size=28 or cifar10,share=0.004.
"""

import json
from pathlib import Path

from protocol import SEEDS, Study, mean, paired, parser
from timing import hardware, header, row

import orthokit as ok
from orthokit.data import open_source
from orthokit.errors import Diverged
from orthokit.training._experiment import run_experiment
from orthokit.training._plan import make_plan

# The rate, and the multiple of the default decay. The search has runs of half the length.
SGD_SETTINGS = ((0.1, 1), (0.3, 1), (0.3, 3))


def compare(study, entry, seeds, against_sgd):
    data, *settings = entry.split(",")
    options = {name: json.loads(value) for name, value in (setting.split("=") for setting in settings)}
    plan = make_plan(open_source(data), ok.Options(progress=False, **options), study.team).near()

    def train(plan):
        try:
            metrics = run_experiment(plan).metrics
        except Diverged:
            return {"validation": 0}
        return {
            "accuracy": 100 * metrics["test_accuracy"],
            "validation": metrics["validation_accuracy"],
            "seconds": metrics["seconds"],
        }

    def run(**changes):
        varied = plan.varied(**changes)
        return study.ledger.get([plan.data.digest(), varied.settings()], lambda: train(varied))

    def sgd(rate, decay, epochs, seed=0):
        usual = {
            "optimizer": "sgd",
            "head": "linear",
            "penalty": "none",
            "init": "default",
            "rate": rate,
            "epochs": epochs,
        }
        return run(weight_decay=decay * plan.varied(**usual).recipe.weight_decay, seed=seed, **usual)

    defaults = [run(seed=seed) for seed in seeds]
    cells = [
        " ".join([Path(data).stem, *settings]),
        plan.recipe.epochs,
        f"{mean(defaults):.2f}",
        mean(defaults, "seconds"),
    ]
    if against_sgd:
        short = max(1, plan.recipe.epochs // 2)
        best = max(SGD_SETTINGS, key=lambda setting: sgd(*setting, short)["validation"])
        epochs = round(
            short
            * mean(defaults, "seconds")
            / min(sgd(*one, short).get("seconds", 1e9) for one in SGD_SETTINGS)
        )
        tuned = [sgd(*best, epochs, seed) for seed in seeds]
        cells += [epochs, f"{mean(tuned):.2f}", mean(tuned, "seconds"), paired(defaults, tuned)]
    row(*cells)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--no-sgd", action="store_true")
    arguments = arguments.parse_args()
    study = Study(arguments.log)
    print(hardware(study.team.device))
    header("Data", "Epochs", "Defaults", "Seconds", "SGD's epochs", "SGD", "Seconds", "Difference")
    for entry in arguments.data:
        compare(study, entry, SEEDS, not arguments.no_sgd)


if __name__ == "__main__":
    main()
