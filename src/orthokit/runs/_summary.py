"""What a user should know of their data before training starts."""

from collections.abc import Callable, Sequence
from typing import Any

from orthokit.training import Plan

_NAMED = 5


def warnings(plan: Plan, name: Callable[[Any], str] = str) -> list[str]:
    """Return a line for each thing that may not be what the user meant. ``name`` shortens a file's path."""
    findings: dict[str, Sequence[Any]] = {
        "Files skipped, as they are not images in a class folder": plan.source.skipped,
        "Images skipped, as they cannot be read": [file for file, _ in plan.data.unreadable],
        "Test images that are also training images, and so flatter the accuracy": plan.data.leaks().tolist(),
    }
    return [f"{title}: {len(items):,} ({_some(items, name)})" for title, items in findings.items() if items]


def summary(plan: Plan) -> list[str]:
    """Return lines on the classes, the counts and the recipe."""
    data, config, world, architecture = plan.data, plan.config, plan.world, plan.config.spec.architecture
    counts = data.train.labels.bincount().tolist()
    by_size = sorted(zip(data.classes, counts, strict=True), key=lambda pair: -pair[1])
    sizes = [f"{name} ({count:,})" for name, count in by_size]
    by_class = ", ".join(sizes) if len(sizes) <= 2 * _NAMED else f"from {sizes[0]} down to {sizes[-1]}"
    _, height, width = architecture.input_shape
    work = f"{config.epochs} epoch{'s' * (config.epochs != 1)} of {config.optimizer} in {config.precision}"
    if config.pretrained and not config.epochs:
        work = "a fitted head, with no fine-tuning"
    uneven = max(counts) >= 10 * min(counts) and not config.settings["balance"]
    return [
        f"{len(data.classes):,} classes: {len(data.train):,} training, {len(data.val):,} validation and "
        f"{len(data.test):,} test images.",
        f"Training images by class: {by_class}." + " If rare classes matter, add --balance." * uneven,
        f"{'Pretrained ' * config.pretrained}{architecture.name} at {width}×{height} on {world.device}"
        + f" and {world.world_size - 1} more" * (world.world_size > 1)
        + f": {work}.",
    ]


def _some(items: Sequence[Any], name: Callable[[Any], str]) -> str:
    return ", ".join(map(name, items[:_NAMED])) + ", ..." * (len(items) > _NAMED)
