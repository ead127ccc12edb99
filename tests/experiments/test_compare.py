import dataclasses
import shlex
import shutil
import time
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats

import orthokit as ok
from orthokit._core.distributed import World
from orthokit.cli import main
from orthokit.data import open_source
from orthokit.experiments import _budget, _compare, _trials, paired_difference
from orthokit.training import make_plan

pytestmark = pytest.mark.usefixtures("brief_sup_walsh")
QUICK = {"width": 0.03, "epochs": 1, "share": 0.4, "device": "cpu", "report": False, "progress": False}


def simulate(random, seeds, images, seed_spread, image_spread, effect=0.0):
    """Six arms' answers. Each has its own luck with seeds and with images, and only the last an effect."""
    skill = 1.5 + 2 * random.normal(size=images) + random.normal(size=(6, seeds, images))
    skill += seed_spread * random.normal(size=(6, seeds, 1)) + image_spread * random.normal(
        size=(6, 1, images)
    )
    skill[-1] += effect
    return [paired_difference(arm > 0, skill[0] > 0, 5).verdict for arm in skill[1:]]


@pytest.mark.parametrize("seeds", [2, 3, 8])
@pytest.mark.parametrize(("seed_spread", "image_spread"), [(0, 0), (0.5, 0), (0, 1), (0.1, 0.5)])
def test_equal_arms_get_a_verdict_at_most_one_time_in_twenty(seeds, seed_spread, image_spread):
    random = np.random.default_rng(0)
    wrong = sum(
        set(simulate(random, seeds, 200, seed_spread, image_spread)) != {"cannot tell"} for _ in range(400)
    )
    assert stats.binomtest(wrong, 400, 0.05, "greater").pvalue > 0.01


def test_a_simulated_effect_is_found():
    random = np.random.default_rng(0)
    assert np.mean([simulate(random, 5, 2000, 0.03, 0.3, 0.5)[-1] == "better" for _ in range(50)]) > 0.9


def test_intervals_match_scipys():
    scores, baseline = np.random.default_rng(0).normal(size=(2, 6))
    found, expected = (
        paired_difference(scores, baseline, 5),
        stats.ttest_rel(scores, baseline).confidence_interval(0.99),
    )
    assert (found.mean - found.reach, found.mean + found.reach) == pytest.approx(expected)


def test_two_seeds_that_tie_give_no_interval():
    difference = paired_difference([71.6, 73.2], [19.0, 20.6])
    assert (str(difference), difference.verdict) == ("+52.60", "cannot tell")


def test_the_same_answers_on_few_images_leave_doubt():
    answers = np.full((3, 20), 100)
    highest = stats.binomtest(0, 20, alternative="less").proportion_ci(0.95).high
    assert paired_difference(answers, answers) == pytest.approx((0, 100 * highest))


@pytest.mark.parametrize("shape", [(6,), (2, 20)])
def test_winning_every_one_of_many_times_is_better(shape):
    assert paired_difference(np.ones(shape), np.zeros(shape)).verdict == "better"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A real comparison, in which one arm's penalty is so strong that it cannot learn."""
    plain = {"head": "linear", "penalty": "none", "init": "data"}
    arms = {
        "baseline": plain,
        "twin": plain | {"momentum": 0.76},  # Other runs, which are no better and no worse.
        "ruined": plain | {"init": "default", "penalty": "conv", "strength": 1e4},
    }
    with mock.patch.object(_compare, "arms_for", return_value=arms):
        yield ok.compare("digits", out=tmp_path_factory.mktemp("compare"), seeds=4, **QUICK)


def test_a_planted_difference_is_found_and_no_other(planted):
    assert [arm.difference and arm.difference.verdict for arm in planted.arms] == [
        None,
        "cannot tell",
        "worse",
    ]
    assert planted.arms[1].difference.reach > 0
    assert "Worse than the tuned baseline: ruined." in repr(planted)


def test_the_printed_command_trains_the_best_model(planted, tmp_path):
    main([*shlex.split(planted.command)[1:], "--out", str(tmp_path), "--no-report", "--device", "cpu"])
    weights = (load_file(folder / "model.safetensors") for folder in (tmp_path, planted.best.path))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_comparison_continues_where_it_stopped(planted):
    cache = planted.path / "runs.jsonl"
    cache.write_bytes(cache.read_bytes()[:-20])
    with mock.patch.object(_trials, "_trial", side_effect=_trials._trial) as trial:
        again = ok.compare("digits", out=planted.path, seeds=4, **QUICK)
    assert trial.call_count == 1
    assert [arm.test_accuracy for arm in again.arms] == [arm.test_accuracy for arm in planted.arms]
    with pytest.raises(ok.InputError, match="other data or options"):
        ok.compare("digits", out=planted.path, **QUICK | {"width": 0.1})


def test_the_test_labels_choose_nothing(planted, tmp_path):
    source = open_source("digits")
    wrong = dataclasses.replace(source.parts["test"], labels=(source.parts["test"].labels + 1) % 10)
    other = ok.compare(
        dataclasses.replace(source, parts=source.parts | {"test": wrong}), out=tmp_path, seeds=4, **QUICK
    )
    assert [arm.settings for arm in other.arms] == [arm.settings for arm in planted.arms]
    assert ok.load(other.best).options == ok.load(planted.best).options


def test_an_interrupted_overwrite_loses_nothing_and_damage_is_found(planted, tmp_path):
    folder = shutil.copytree(planted.path, tmp_path / "compare")
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    options = QUICK | {"out": folder, "overwrite": True, "seeds": 2, "width": 0.04}
    with (
        mock.patch.object(_trials, "_trial", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        ok.compare("digits", **options)
    assert {path: path.read_bytes() for path in before} == before
    ok.compare("digits", **options)
    assert {*folder.rglob("*.*")} == before.keys()
    (folder / "runs.jsonl").write_text((folder / "runs.jsonl").read_text().replace("[0.", "[1.", 1))
    with pytest.raises(ok.InputError, match="damaged"):
        ok.compare("digits", **options | {"overwrite": False})


def test_small_uneven_data_is_cross_validated_on_the_balanced_accuracy(planted, digits, tmp_path):
    rows = torch.cat([(digits[1] == digit).nonzero()[:count, 0] for digit, count in ((3, 80), (8, 20))])
    data, options = [part[rows] for part in digits], QUICK | {"share": 1, "balance": True, "seeds": 2}
    with mock.patch.object(_trials, "class_weights", side_effect=_trials.class_weights) as weights:
        found = ok.compare(data, out=tmp_path, **options)
    assert "3-fold cross-validation" in found.method
    assert weights.call_args_list[0].args[0].bincount().tolist() == [64, 16]
    # Naming the common class alone would score 80% of the images, and 50% of the classes.
    assert found.arms[-1].validation_accuracy < 0.7
    assert ok.load(found.best).options["momentum"] == 0.75


@pytest.mark.parametrize(("gained", "leader"), [(2, "baseline"), (15, "other")])
def test_the_baseline_stays_best_unless_it_is_beaten_beyond_noise(gained, leader):
    plan = make_plan(open_source("digits"), ok.Options(), World(torch.device("cpu")))
    judged = {
        name: [{"val_right": _trials._packed(torch.arange(80) < count)}]
        for name, count in {"baseline": 50, "other": 50 + gained}.items()
    }
    assert _trials._leader(judged, np.zeros(80, int), plan) == leader


@pytest.mark.parametrize(
    ("fixed", "epoch", "minutes", "options", "search_runs"),
    [
        (0.5, 0.01, None, {"epochs": 7}, 5),
        (0.5, 1, 2, {"epochs": 4}, 5),
        (0.5, 30, None, {"epochs": 1}, 5),
        (0.5, 30, 5, {"epochs": 1, "share": 0.33}, 5),
        (3, 1, 1, {"epochs": 1}, 1),
    ],
)
def test_runs_are_cut_to_fit_and_the_default_budget_stretches(fixed, epoch, minutes, options, search_runs):
    plan = make_plan(open_source("digits"), ok.Options(), World(torch.device("cpu")))
    costs, arms = _budget._Costs(fixed, epoch / len(plan.data.train), 0), {"baseline": {}, "other": {}}
    with mock.patch.multiple(_budget, _pilot=lambda *_: costs, _glance=lambda _: costs):
        budget = _budget.fit_budget(plan, ok.Options(), arms, 5, minutes, time.perf_counter())
    assert (budget["options"], budget["search_runs"]) == (options, search_runs)


def test_seeds_after_the_second_yield_to_the_deadline():
    assert [len(list(_trials._in_time(range(5), time.perf_counter() + left))) for left in (-1, 99)] == [2, 5]


def test_an_impossible_budget_is_refused_before_any_training(tmp_path):
    with mock.patch.object(_budget, "_pilot", side_effect=_budget._pilot) as pilot:  # noqa: SIM117
        with pytest.raises(ok.InputError, match="Raise --minutes"):
            ok.compare("digits", out=tmp_path, minutes=1e-3, **QUICK)
    assert (pilot.call_count, list(tmp_path.iterdir())) == (0, [])


def test_with_no_time_to_search_only_the_seeds_are_trained(tmp_path, write_folder):
    folder = write_folder(tmp_path / "data", {"a": 0, "b": 1})
    arms = {"baseline": {"head": "linear"}, "code head": {"head": "code"}}
    budget = {"options": {"epochs": 1}, "arms": list(arms), "search_runs": 1, "minutes": 1}
    with (
        mock.patch.object(_compare, "arms_for", return_value=arms),
        mock.patch.object(_compare, "fit_budget", return_value=budget),
        mock.patch.object(_trials, "train_model", side_effect=_trials.train_model) as trained,
    ):
        found = ok.compare(folder, out=tmp_path / "out", seeds=2, **QUICK)
    assert trained.call_count == 4
    assert "no time to tune" in found.method
