"""The untouched defaults, beside other recipes that get the same time on the same network.

Each of --data is a set, perhaps followed by options, as in omniglot,size=28 or cifar10,share=0.004.
"""

import json
from pathlib import Path

from protocol import SEEDS, Study, mean, paired, parser
from timing import hardware, header, row

import orthokit as ok
from orthokit._core.errors import Diverged
from orthokit.data import open_source
from orthokit.training import make_plan, run_experiment

SGD = {"optimizer": "sgd", "head": "linear", "penalty": "none", "init": "default"}
# The rate, and the multiple of the default decay. The search has runs of half the length.
SGD_SETTINGS = ((0.1, 1), (0.3, 1), (0.3, 3))


def run(study, plan):
    def train():
        try:
            metrics = run_experiment(plan).metrics
        except Diverged:
            return {"validation": 0, "accuracy": 0, "pace": float("inf"), "seconds": 0}
        return {
            "accuracy": 100 * metrics["test_accuracy"],
            "validation": metrics["validation_accuracy"],
            "seconds": metrics["seconds"],
            "pace": metrics["seconds"] / plan.config.epochs,
        }

    return study.cache.get([plan.data.digest(), plan.config.settings], train)


def tuned_sgd(study, plan, seconds):
    def varied(rate, decay, epochs):
        usual = plan.with_options(rate=rate, epochs=epochs, **SGD)
        return usual.with_options(weight_decay=decay * usual.config.weight_decay)

    search = {one: run(study, varied(*one, max(1, plan.config.epochs // 2))) for one in SGD_SETTINGS}
    best = max(search, key=lambda one: search[one]["validation"])
    return f"SGD at {best[0]}", varied(*best, round(seconds / min(one["pace"] for one in search.values())))


def other_head(study, plan, seconds):
    head = "linear" if plan.config.settings["head"] == "code" else "code"
    return f"--head {head}", plan.with_options(head=head)


def other_penalty(study, plan, seconds):
    varied = plan.with_options(penalty="none" if plan.config.penalty else "conv")
    return f"--penalty {varied.config.settings['penalty']}", varied.with_options(
        epochs=round(seconds / run(study, varied)["pace"])
    )


RIVALS = {"sgd": tuned_sgd, "head": other_head, "penalty": other_penalty}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--against", nargs="*", choices=RIVALS, default=list(RIVALS))
    arguments = arguments.parse_args()
    study = Study(arguments.log)
    print(hardware(study.world.device))
    header("Data", "Recipe", "Epochs", "Seconds", "Test accuracy", "The defaults' lead")
    for entry in arguments.data:
        data, *settings = entry.split(",")
        options = {name: json.loads(value) for name, value in (one.split("=") for one in settings)}
        plan = make_plan(open_source(data), ok.Options(progress=False, **options), study.world).on_device()
        defaults = [run(study, plan.with_options(seed=seed)) for seed in SEEDS]
        took = mean(defaults, "seconds")
        row(
            " ".join([Path(data).stem, *settings]),
            "defaults",
            plan.config.epochs,
            took,
            f"{mean(defaults):.2f}",
            "",
        )
        for rival in arguments.against:
            name, other = RIVALS[rival](study, plan, took)
            runs = [run(study, other.with_options(seed=seed)) for seed in SEEDS]
            row(
                "",
                name,
                other.config.epochs,
                mean(runs, "seconds"),
                f"{mean(runs):.2f}",
                paired(defaults, runs),
            )


if __name__ == "__main__":
    main()
