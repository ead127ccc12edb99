"""Accuracy after three epochs from each start, with the rate tuned for each and the initialiser timed."""

from protocol import Study, mean, paired, parser
from timing import hardware, header, row
from timm.models import VisionTransformer
from torch import nn

from orthokit.models import build

STARTS = ("default", "lsuv", "sup-walsh", "data")


def without_batch_norm(architecture):
    layers = []
    for layer in build(architecture):
        if isinstance(layer, nn.Conv2d):
            layer = nn.Conv2d(layer.in_channels, layer.out_channels, layer.kernel_size, padding=layer.padding)
        if not isinstance(layer, nn.BatchNorm2d):
            layers.append(layer)
    return nn.Sequential(*layers)


def small_vit(architecture):
    channels, side, _ = architecture.input_shape
    return VisionTransformer(
        side, 4, channels, architecture.classes, embed_dim=64, depth=3, num_heads=2, mlp_ratio=2
    )


OWN = {"ocl-no-norm": without_batch_norm, "small-vit": small_vit}
# Each network's optimiser, and the rates tried for every start.
RECIPES = {
    "ocl": ("sgd", (0.03, 0.1, 0.3)),
    "ocl-no-norm": ("sgd", (0.01, 0.03, 0.1)),
    "cifar-resnet18": ("sgd", (0.03, 0.1, 0.3)),
    "small-vit": ("adam", (0.001, 0.003, 0.01)),
}
DECAYS = {"sgd": 5e-4, "adam": 0.05}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--networks", nargs="+", choices=RECIPES, default=list(RECIPES))
    arguments = arguments.parse_args()
    study = Study(arguments.log, OWN)
    print(hardware())
    for data in arguments.data:
        header("Network", "Start", "Epochs", "Rate", "Accuracy", "Against the default", "Seconds")
        for model in arguments.networks:
            baseline, (optimizer, rates) = None, RECIPES[model]
            for init, epochs in [*((start, 3) for start in STARTS), ("data", 1)]:
                settings = {"model": model, "optimizer": optimizer, "init": init, "epochs": epochs}
                settings["weight_decay"] = DECAYS[optimizer]
                best, runs = study.tuned(data, [{"rate": rate} for rate in rates], **settings)
                gap = paired(runs, baseline) if baseline else ""
                baseline = baseline or runs
                row(model, init, epochs, best["rate"], f"{mean(runs):.1f}", gap, mean(runs, "seconds"))


if __name__ == "__main__":
    main()
