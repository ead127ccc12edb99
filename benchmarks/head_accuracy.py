"""The code head with its defaults, against a linear head with tuned smoothing and decay."""

from protocol import Study, mean, paired, parser
from timing import hardware, header, row

# The largest class keeps its 1,000 images, and the smallest gets 10.
LONG_TAIL = {"imbalance": 100, "count": 2480}
TASKS = {
    "clean": {},
    "100:1": LONG_TAIL,
    "100:1, adjusted": LONG_TAIL | {"balance": True},
    "40% label noise": {"noise": 0.4, "epochs": 30},
}
LINEAR = [{}, {"label_smoothing": 0.1}, {"label_smoothing": 0.1, "weight_decay": 1.5}]
FOR_WRONG_LABELS = [{"beta": 1.0}, {"beta": 1.0, "weight_decay": 0.6}]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments.add_argument("--defaults", action="store_true", help="train's own recipe, with no head tuned")
    arguments = arguments.parse_args()
    study = Study(arguments.log, protocol={}) if arguments.defaults else Study(arguments.log)
    print(hardware())
    for data in arguments.data:
        header(
            "Labels",
            "Linear",
            "Code",
            "Difference",
            "Linear ECE",
            "Code ECE",
            "Difference",
            "Settings",
        )
        for name in arguments.tasks:
            task = TASKS[name]
            best, linear = study.tuned(data, [{}] if arguments.defaults else LINEAR, head="linear", **task)
            is_tuned = "noise" in task and not arguments.defaults
            ours, code = study.tuned(data, FOR_WRONG_LABELS if is_tuned else [{}], head="code", **task)
            cells = [
                (f"{mean(linear, figure):.2f}", f"{mean(code, figure):.2f}", paired(code, linear, figure))
                for figure in ("accuracy", "calibration")
            ]
            row(name, *cells[0], *cells[1], f"{best or 'default'}; {ours or 'default'}")


if __name__ == "__main__":
    main()
