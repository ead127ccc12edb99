"""The experiments by name, with what they claim and cost."""

from typing import NamedTuple

from orthokit._core.tables import Table


class Experiment(NamedTuple):
    """``function`` is the module in this package and the function in it, which takes a study."""

    function: str
    claim: str
    data: tuple[str, ...]
    """The names that ``--data`` takes."""
    quick_minutes: int
    paper_cost: str
    medium_minutes: int | None = None


_OCL_SETS = ("mnist", "fashion-mnist", "cifar10", "svhn")
SETS = (*_OCL_SETS, "cifar100", "omniglot")

EXPERIMENTS = {
    "ocl-accuracy": Experiment(
        "_ocl.accuracy",
        "A fixed Kasami classifier beats a learned one",
        _OCL_SETS,
        9,
        "96 runs of 200 epochs",
        medium_minutes=52,
    ),
    "ocl-beta": Experiment(
        "_ocl.beta", "β = 0.9 is the best mix of the two losses", _OCL_SETS, 13, "192 runs of 200 epochs"
    ),
    "ocl-latents": Experiment(
        "_ocl.latents", "The latents of noisy sinusoids can be read", (), 1, "12 runs of 200 epochs"
    ),
    "ocl-ensemble": Experiment(
        "_ocl.ensemble",
        "Networks can each learn a slice of the code",
        ("cifar10",),
        12,
        "24 runs of 30 epochs",
    ),
    "ocnn-accuracy": Experiment(
        "_ocnn.accuracy",
        "Orthogonal convolutions raise accuracy",
        ("cifar100", "images"),
        12,
        "84 runs of 200 epochs",
        medium_minutes=48,
    ),
    "ocnn-spectrum": Experiment(
        "_ocnn_uses.spectrum",
        "They flatten spectra and cut redundancy",
        ("cifar10",),
        8,
        "14 runs of 200 epochs",
    ),
    "ocnn-inpainting": Experiment(
        "_inpainting.inpainting",
        "They improve a deep image prior",
        ("photos",),
        2,
        "13 fits a photo, of 5,000 steps",
    ),
    "ocnn-attack": Experiment(
        "_ocnn_uses.attack",
        "They resist a black-box attack for longer",
        ("cifar10",),
        10,
        "14 runs of 200 epochs",
    ),
    "ocnn-retrieval": Experiment(
        "_ocnn_uses.retrieval",
        "Their features retrieve unseen classes better",
        ("omniglot", "images"),
        5,
        "14 runs of 200 epochs",
    ),
    "ocnn-dissection": Experiment(
        "_ocnn_uses.dissection",
        "They give more concept detectors",
        ("cifar10", "images", "concepts"),
        7,
        "14 runs of 200 epochs",
    ),
    "ocnn-gan": Experiment(
        "_gan.gan", "They make a GAN better, sooner", ("cifar10",), 5, "11 runs of 50,000 steps"
    ),
    "sup-walsh-accuracy": Experiment(
        "_sup_walsh.accuracy",
        "Sup-Walsh starts learn faster",
        _OCL_SETS[:3],
        9,
        "147 runs of 10 epochs",
        medium_minutes=70,
    ),
    "sup-walsh-embedding": Experiment(
        "_sup_walsh.embedding",
        "t-SNE is the best projection, and classes move apart",
        ("mnist",),
        4,
        "18 runs of 10 epochs",
    ),
}


def listing() -> str:
    """Return a line for each experiment, under a header."""
    rows = [("Experiment", "Claim", "quick, on one core", "medium, on one core", "paper, for a GPU")]
    for name, one in EXPERIMENTS.items():
        medium = f"{one.medium_minutes} min" if one.medium_minutes else ""
        rows.append((name, one.claim, f"{one.quick_minutes} min", medium, one.paper_cost))
    note = "Only each paper's central claim has --scale medium. At smoke, each takes seconds and no network."
    return f"{Table(rows[0], rows[1:])}\n\n{note}"
