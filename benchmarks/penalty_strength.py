"""Accuracy at several strengths and in both forms, and then the default against no penalty."""

from protocol import Study, mean, paired, parser
from timing import hardware, header, row

NETWORKS = {
    "small": {},
    "large": {"model": "cifar-resnet18", "width": 0.5, "optimizer": "sgd", "rate": 0.1, "count": 2000},
}
SETTINGS = [(True, 1e-4), (True, 1e-3), (True, 1e-2), (False, 1e-2), (False, 1e-1)]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    arguments.add_argument("--validation-only", action="store_true")
    arguments = arguments.parse_args()
    study = Study(arguments.log)
    print(hardware())
    for data in arguments.data:
        for name in arguments.networks:
            network = NETWORKS[name] | {"head": "linear"}
            header(f"{name} network", "Strength", "Validation accuracy")
            row("none", "", f"{study.run(data, split='val', **network)['accuracy']:.1f}")
            for squared, strength in SETTINGS:
                run = study.run(
                    data, split="val", penalty="conv", squared=squared, strength=strength, **network
                )
                row("squared" if squared else "root", strength, f"{run['accuracy']:.1f}")
            if not arguments.validation_only:
                plain, penalised = (
                    study.tuned(data, [arm], **network)[1] for arm in ({}, {"penalty": "conv"})
                )
                header("Test accuracy, no penalty", "Default penalty", "Difference")
                row(f"{mean(plain):.2f}", f"{mean(penalised):.2f}", paired(penalised, plain))


if __name__ == "__main__":
    main()
