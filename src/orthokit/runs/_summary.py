"""What a user should know of their data before training starts."""

from collections.abc import Callable, Sequence
from typing import Any

from orthokit._core.errors import some
from orthokit._core.files import log
from orthokit.data import in_two_classes
from orthokit.training import Plan

_NAMED = 5
_OVERLAPS = {
    ("test", "train"): "Test images with a copy or their group in training, which flatter the accuracy",
    ("test", "val"): "Test images with a copy or their group in validation, which flatter the accuracy",
    ("val", "train"): "Validation images with a copy or their group in training",
}


def announce(plan: Plan, *, counts: bool = True) -> None:
    """Print the summary, with or without its counts, unless progress is off, and the warnings."""
    if plan.world.is_primary:
        log(*(summary(plan, counts=counts) if plan.config.progress else []), *warnings(plan))


def warnings(plan: Plan, name: Callable[[Any], str] = str) -> list[str]:
    """Return a line for each thing that may not be what the user meant. ``name`` shortens a file's path."""
    findings: dict[str, Sequence[Any]] = {
        "Files not used": plan.source.skipped,
        "Images skipped, as they cannot be read": [file for file, _ in plan.data.unreadable],
    }
    splits = plan.data.train, plan.data.val, plan.data.test
    parts = ((split.origins, split.identities.exact, split.labels.cpu()) for split in splits if split)
    findings["Images that are also in another class"] = in_two_classes(parts)
    for pair, title in _OVERLAPS.items():
        findings[title] = getattr(plan.data, pair[0]).origins[plan.data.overlaps[pair].numpy()].tolist()
    return [
        f"{title}: {len(items):,} ({some(items, _NAMED, name)})" for title, items in findings.items() if items
    ]


def summary(plan: Plan, *, counts: bool = True) -> list[str]:
    """Return lines on how the data was read, the counts, the classes and, last, the recipe."""
    data, config, world, architecture = plan.data, plan.config, plan.world, plan.config.spec.architecture
    by_name = {
        data.classes[label]: count
        for label, count in enumerate(data.train.labels.bincount().tolist())
        if count
    }
    sizes = [f"{name} ({count:,})" for name, count in sorted(by_name.items(), key=lambda pair: -pair[1])]
    by_class = ", ".join(sizes) if len(sizes) <= 2 * _NAMED else f"from {sizes[0]} down to {sizes[-1]}"
    uneven = max(by_name.values()) >= 10 * min(by_name.values()) and not config.settings["balance"]
    splits = f"{len(data.train):,} training, {len(data.val):,} validation and {len(data.test):,} test images"
    if not data.test:
        splits = f"{len(data.train):,} images, all used for training and scored by cross-validation"
    _, height, width = architecture.input_shape
    epochs = "1 epoch" if config.epochs == 1 else f"{config.epochs} epochs"
    where = f"{world.device} and {world.world_size - 1} more" if world.world_size > 1 else world.device
    work = f"{epochs} of {config.optimizer} in {config.precision}"
    if config.pretrained and not config.epochs:
        work = "a fitted head, with no fine-tuning"
    network = f"Pretrained {architecture.name}" if config.pretrained else architecture.name
    if config.spec.certify is not None:
        network = "The orthogonal network, from scratch,"
    advice = " If rare classes matter, add --balance." if uneven else ""
    return [
        *([f"Read: {plan.source.reading}."] if plan.source.reading else []),
        *([f"{len(data.classes):,} classes: {splits}."] if counts else []),
        *([f"Training images by class: {by_class}.{advice}"] if counts else []),
        f"{network} at {width}×{height} on {where}: {work}.",
    ]
