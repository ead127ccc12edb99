"""A new run that knows what an earlier one did, and more images."""

import dataclasses
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orthokit import init
from orthokit._core.distributed import World, process_group
from orthokit._core.errors import InputError
from orthokit._core.files import log
from orthokit._core.isolation import seeded
from orthokit._core.torchrun import launched_ranks
from orthokit.config.backbone import Backbone
from orthokit.config.options import LOCAL, STEP_SETTINGS, Options, flag, given_options
from orthokit.config.user_code import Callback, UserCode, take_user_code
from orthokit.data import Chunk, Data, Seen, Source, Split, decode_splits, merge_seen, open_source
from orthokit.features import FeatureBank
from orthokit.heads import head_kind
from orthokit.inference import (
    FEATURES,
    REPORT,
    ModelFile,
    model_path,
    place_,
    read_model,
    read_seen,
    read_tensors,
)
from orthokit.models import CUSTOM, build
from orthokit.runs._folder import Run, claim, refuse_if_used, write_run
from orthokit.runs._report import write_report
from orthokit.runs._summary import announce
from orthokit.training import Earlier, Plan, TrainResult, fit_frozen, make_plan, run_experiment

_ALWAYS = (*LOCAL, "skip_unreadable", "balance", "seed")
_WHEN_TRAINING = (*STEP_SETTINGS, "epochs", "flip", "validation", "share", "precision")
# What a run that trains again takes from the first. The rest is derived anew, for the new data.
_KEPT = (
    *("model", "pretrained", "stages", "width", "head", "codes", "sharpness", "members", "certify"),
    *("tta", "flip", "balance", "seed", "optimizer", "augment", "transform"),
)


def update(
    run: str | PathLike[str], data: Data, *, callbacks: Sequence[Callback] = (), **options: Any
) -> Run:
    """Make a new run that also knows these images, classes and corrected labels. The old run never changes.

    A run with a frozen body needs only the new images, and the result is that of training on everything.
    A network that was trained needs images of all its classes, and goes on training from its weights.

    Args:
        run: A run folder.
        data: As for :func:`train`. An image that the run knows takes its new label.
        callbacks, options: As for :func:`train`, but the network and its input stay as they are.
    """
    given, user = take_user_code(given_options(options, ["callbacks"]), callbacks)
    chosen, path = Options(**given), model_path(run)
    file, frozen = read_model(path), path.with_name(FEATURES).exists()
    _check(chosen, given, path, frozen)
    if (seen := read_seen(path)) is None:
        raise InputError(f"update needs the whole run folder, to know which images {path} has learnt from.")
    source = open_source(data, **chosen.reading()).spelt_as(file.spec.classes)
    with (
        process_group(chosen.device) as world,
        claim(chosen.out, f"{path.resolve().parent.name}-update") as folder,
    ):
        if not chosen.overwrite:
            refuse_if_used(folder)
        if frozen:
            tensors, metadata = read_tensors(path.with_name(FEATURES))
            earlier = Earlier(FeatureBank(metadata["classes"], **tensors), seen[0], file.spec.heads)
            plan = _frozen_plan(file, source, Options(**{**file.options, **given}), world, user)
        else:
            plan = _training_plan(file, source, given, world, user)
        classes = list(dict.fromkeys([*file.spec.classes, *source.classes]))
        plan = dataclasses.replace(plan, data=plan.data.with_classes(classes))
        plan = _without_learnt(plan, Seen(seen[0], file.spec.pixels))
        announce(plan, counts=not frozen)
        result = fit_frozen(plan, file.build(user.model), earlier) if frozen else _train_further(plan, file)
        log(*_changes(file, earlier.bank if frozen else None, result, show_counts=chosen.progress))
        write_run(folder, plan, result, merge_seen(seen[0], plan.data.seen()))
        if chosen.report:
            write_report(folder / REPORT, plan, result)
    return Run(folder, result.metrics)


def _check(options: Options, given: dict[str, Any], model: Path, frozen: bool) -> None:
    if options.out is not None and Path(options.out).expanduser().resolve() == model.resolve().parent:
        raise InputError("update never alters the old run. Choose another --out.")
    if options.resume or launched_ranks()[1] > 1:
        raise InputError("update runs in one process, from start to end. Leave out --resume and torchrun.")
    for name in given.keys() - {*_ALWAYS, *(() if frozen else _WHEN_TRAINING)}:
        if (name, given[name]) != ("model", CUSTOM):
            work = "fits the head again" if frozen else "trains the network further"
            raise InputError(f"update {work}, and cannot change {flag(name)}. For that, use train.")


def _changes(
    file: ModelFile, old: FeatureBank | None, result: TrainResult, *, show_counts: bool
) -> Iterator[str]:
    """Say what the new run knows that the old did not. A change of classes is always said."""
    before, after, new = file.spec.classes, result.spec.classes, result.bank
    if added := sorted(set(after) - set(before)):
        yield f"New classes: {added}."
    if dropped := sorted(set(before) - set(after)):
        yield f"Classes dropped, as all their images have other labels now: {dropped}. Later ones move up."
    if old is None or new is None:
        return
    known, names = torch.isin(new.keys, old.keys), np.array(after)[new.labels.numpy()]
    corrected = (names[known.numpy()] != np.array(before)[old.labels.numpy()]).sum()
    if show_counts:
        yield f"New images: {int((~known).sum()):,}. Labels corrected: {corrected:,}. In all: {len(known):,}."
    pairs = torch.stack([new.groups, new.labels], 1).unique(dim=0)
    groups, labels = pairs[:, 0].unique(return_counts=True)
    clashing = torch.isin(new.groups, groups[labels > 1]) & torch.isin(new.groups, new.groups[known]) & ~known
    if clashing.any() and not result.data.train.identities.groups.any():
        yield (
            f"New images that are near copies of old ones with another label: {int(clashing.sum()):,}. "
            "Both labels are kept. To correct a label, give the same file."
        )


def _backbone(file: ModelFile) -> Backbone:
    spec, architecture = file.spec, file.spec.architecture
    shape: Any = tuple(architecture.input_shape)
    pretrained = file.options["pretrained"]
    return Backbone(
        architecture.name, architecture.stages, pretrained, shape, spec.pixels, (spec.mean, spec.std)
    )


def _frozen_plan(file: ModelFile, source: Source, options: Options, world: World, user: UserCode) -> Plan:
    data = decode_splits(
        source,
        file.spec.pixels,
        validation=0,
        cut_test=False,
        skip_unreadable=options.skip_unreadable,
        progress=options.progress,
        known_classes=file.spec.classes,
    )
    options = dataclasses.replace(options, share=1.0, validation=None)
    return Plan(options, _backbone(file), source, data, world, user, frozen=True)


def _training_plan(
    file: ModelFile, source: Source, given: dict[str, Any], world: World, user: UserCode
) -> Plan:
    if missing := [name for name in file.spec.classes if name not in source.classes]:
        raise InputError(
            f"This run keeps no features of its images, so update trains it further, and it would forget the "
            f"classes that {source.name} lacks: {missing[:10]}. Add some images of every class."
        )
    kept = {name: file.options[name] for name in _KEPT if name in file.options}
    plan = make_plan(source, Options(**kept | given, init="default"), world, user, backbone=_backbone(file))
    plan.check_options()
    return plan


def _without_learnt(plan: Plan, seen: Seen) -> Plan:
    """Return the plan with no image in its held-out splits that the old run has learnt from.

    Those that were cut from the training images go back to them, as their labels may be corrections.
    """
    splits = {name: getattr(plan.data, name) for name in ("train", "val", "test")}
    for name in ("val", "test"):
        learnt = _learnt(splits[name], plan.source, seen)
        if splits[name].part == splits["train"].part:
            splits["train"] = splits["train"].joined(splits[name].take(learnt))
        splits[name] = splits[name].take(~learnt)
    if not (splits["test"] or plan.frozen):
        raise InputError(f"{plan.source.name} has too few new images to keep any for testing. Add some.")
    return plan.with_data(**splits)


def _learnt(split: Split, source: Source, seen: Seen) -> Tensor:
    images, found = source.parts[split.part].images, [torch.zeros(0, dtype=torch.bool)]
    for start in range(0, len(split), 512):
        some = split.take(slice(start, start + 512))
        inputs = images[some.origins] if isinstance(images, np.ndarray) else some.origins.tolist()
        found.append(seen.matches(Chunk(some.pixels(), list(range(len(some))), inputs, [], [])))
    return torch.cat(found)


def _train_further(plan: Plan, file: ModelFile) -> TrainResult:
    # Built even if it must grow, as that checks that a user's network is the same.
    model = file.build(plan.user.model)
    new, old = plan.config.spec.architecture, file.spec.architecture
    if new != dataclasses.replace(old, input_shape=new.input_shape):
        model = _grown(plan, file)
    return run_experiment(plan, model, to_ship=True)


def _grown(plan: Plan, file: ModelFile) -> nn.Module:
    """Return a model for the new classes, with every old weight that still fits."""
    spec, device = plan.config.spec, plan.world.device
    with seeded(plan.config.seed, device):
        model = build(spec.architecture, factory=plan.user.model)
    state = model.state_dict()
    state.update({n: t for n, t in file.weights.items() if n in state and state[n].shape == t.shape})
    model.load_state_dict(state)
    place_(model, spec, device)
    if head_kind(spec.architecture.head).fittable and spec.certify is None and spec.architecture.members == 1:
        init.fit_head_(model, plan.training_pair(), seed=plan.config.seed)
    return model
