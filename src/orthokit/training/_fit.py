"""One run in memory: start a model, train it and test it."""

import inspect
import time
from contextlib import nullcontext

import torch
from torch import nn

from orthokit import init
from orthokit._core.isolation import seeded, without_tf32
from orthokit._core.registry import INITIALISERS, lookup
from orthokit.heads import CodeEnsemble, head_kind
from orthokit.inference import Evaluation, Scorer, place_, with_heads
from orthokit.models import build, finish_certified_
from orthokit.training._checkpoint import Checkpointer
from orthokit.training._evaluate import calibrate, evaluate, fit_detector
from orthokit.training._frozen import fit_frozen
from orthokit.training._loop import TrainState, fit
from orthokit.training._plan import Plan
from orthokit.training._result import TrainResult

# A head that no training follows is fitted to this many images at most.
_MOST_FITTED = 50_000


def run_experiment(
    plan: Plan,
    model: nn.Module | None = None,
    checkpointer: Checkpointer | None = None,
    *,
    to_ship: bool = False,
) -> TrainResult:
    """Train and test the plan's model, or another that takes the same input.

    A model ``to_ship`` gets a detector of unknown images, and is calibrated even with no validation split.
    """
    if plan.frozen:
        return fit_frozen(plan, model)
    model, state = train_model(plan, model, checkpointer)
    data, world, detector, val = plan.data, plan.world, None, Evaluation.cat([])
    spec = with_heads(plan.config.spec, model) if to_ship else plan.config.spec
    # In float32, as a loaded model predicts.
    if held_out := data.val or (to_ship and data.test):
        spec, some, scores = calibrate(model, spec, held_out, world)
        detector = fit_detector(model, spec, data.train, scores, world) if to_ship else None
        if len(some) == len(data.val):
            unknown = None if detector is None else detector(scores.summary, scores.frames)
            val = Evaluation.of(scores._replace(unknown=unknown), some.labels)
    scorer = Scorer(model, spec, detector, radii=True)
    if len(val.labels) < len(data.val):
        val = evaluate(scorer, data.val, world)
    return TrainResult(
        model=model,
        spec=spec,
        data=data,
        test=evaluate(scorer, data.test, world),
        val=val,
        seconds=state.seconds,
        history=state.history,
        kept_epoch=state.kept_epoch,
        detector=detector,
        bound=None if scorer.certified is None else scorer.certified.bound,
        calibrated_on_test=to_ship and not data.val,
    )


def train_model(
    plan: Plan, model: nn.Module | None = None, checkpointer: Checkpointer | None = None
) -> tuple[nn.Module, TrainState]:
    """Return the trained model, in evaluation mode, without a look at the test split."""
    device, checkpointer, plan = plan.world.device, checkpointer or Checkpointer(), plan.on_device()
    with seeded(plan.config.seed, device), torch.enable_grad():
        if model is None:
            model = build(
                plan.config.spec.architecture,
                pretrained=plan.config.pretrained and not checkpointer.started,
                factory=plan.user.model,
            )
        place_(model, plan.config.spec, device)
        state = checkpointer.restore(model, plan.config.spec)
        members = list(model.members) if isinstance(model, CodeEnsemble) else [model]
        for number in range(state.member, len(members)):
            if number > state.member:
                state = TrainState(number, 0, state.seconds, state.history, state.kept_epoch)
            if state.step == 0:
                start = time.perf_counter()
                _initialise(members[number], plan, hash((plan.config.seed, number)) % 2**63)
                state.seconds += time.perf_counter() - start
            if plan.config.epochs:
                with without_tf32(device) if plan.config.precision == "float32" else nullcontext():
                    fit(
                        members[number],
                        plan,
                        state,
                        lambda get: checkpointer.maybe_save(model, plan.config.spec, get),
                    )
        if plan.config.spec.certify is not None:
            finish_certified_(model)
    return model.eval(), state


def _initialise(model: nn.Module, plan: Plan, seed: int) -> None:
    config, data = plan.config, plan.training_pair()
    if config.init != "default" and not config.pretrained:
        initialiser = lookup(INITIALISERS, config.init)
        offered, taken = (
            {"data": data, "progress": config.progress},
            inspect.signature(initialiser).parameters,
        )
        initialiser(model, seed=seed, **{name: offered[name] for name in offered.keys() & taken})
    elif config.init != "default" and head_kind(config.spec.architecture.head).fittable:
        init.fit_head_(
            model,
            data,
            samples=5000 if config.epochs else _MOST_FITTED,
            balance=config.settings["balance"],
            seed=seed,
        )
