"""Running one of the papers' experiments, and saving what it found."""

import importlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from orthokit._core.distributed import process_group
from orthokit._core.errors import InputError
from orthokit._core.files import replace_files
from orthokit._core.hardware import describe
from orthokit._core.tables import Table
from orthokit.experiments import ResultCache
from orthokit.papers._findings import Findings
from orthokit.papers._study import SCALES, Study
from orthokit.papers.catalogue import EXPERIMENTS, SETS
from orthokit.report import png
from orthokit.runs import claim


@dataclass(frozen=True, repr=False)
class Reproduction:
    """What an experiment found. It prints as its table, with its notes and departures from the paper."""

    path: Path
    table: Table
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join([str(self.table), "", *self.notes, f"\nSaved in {self.path}"])


def reproduce(
    experiment: str,
    scale: str = "quick",
    *,
    data: Mapping[str, str | PathLike[str]] | None = None,
    out: str | PathLike[str] | None = None,
    seeds: int | None = None,
    epochs: int | None = None,
    only: Sequence[str] = (),
    device: str = "auto",
    progress: bool = True,
) -> Reproduction:
    """Repeat an experiment of the three papers, and write its table and figures. A repeated call continues.

    Args:
        experiment: A name that ``orthokit reproduce`` lists.
        scale: ``smoke`` (seconds, offline), ``quick`` (minutes on two cores), ``medium`` (about an hour,
            for each paper's accuracy experiment) or ``paper``.
        data: A folder or ``.npz`` file for some of the experiment's sets, by name.
        out: Gets a folder for the experiment and scale. The default is ``runs/papers``.
        seeds, epochs: Instead of the scale's.
        only: Keep to these of the experiment's sets, shares or models.
    """
    places = {name: str(Path(place).expanduser().resolve()) for name, place in (data or {}).items()}
    _check(experiment, scale, places, seeds, epochs)
    module, function = EXPERIMENTS[experiment].function.split(".")
    folder = Path(out or "runs/papers").expanduser() / f"{experiment}-{scale}"
    with process_group(device) as world, ExitStack() as stack:
        if world.world_size > 1 and experiment != "ocnn-accuracy":
            raise InputError(f"{experiment} runs in one process. Start it without torchrun.")
        if world.is_primary:
            stack.enter_context(claim(folder, experiment))
        cache = ResultCache(folder / "runs.jsonl", world)
        study = Study(scale, places, world, folder, cache, seeds, epochs, only, progress)
        findings: Findings = getattr(importlib.import_module(f"orthokit.papers.{module}"), function)(study)
        if not findings.rows:
            raise InputError(" ".join(study.not_measured))
        result = Reproduction(folder, findings.table(), _notes(study, findings))
        if world.is_primary:
            _save(result, experiment, findings)
    return result


def _check(experiment: str, scale: str, places: Mapping[str, str], *counts: int | None) -> None:
    if experiment not in EXPERIMENTS:
        raise InputError(f"There is no experiment {experiment!r}. Choose from {', '.join(EXPERIMENTS)}.")
    if scale not in SCALES or any(count is not None and count < 1 for count in counts):
        raise InputError(f"--scale is one of {', '.join(SCALES)}, and --seeds and --epochs are at least 1.")
    if scale == "medium" and not EXPERIMENTS[experiment].medium_minutes:
        others = ", ".join(name for name, one in EXPERIMENTS.items() if one.medium_minutes)
        raise InputError(f"{experiment} has no medium scale. These have: {others}.")
    read = ", ".join(EXPERIMENTS[experiment].data) or "none"
    # A copy of a set may be given to any experiment. One's own images must not go unread.
    for name in places.keys() - {*EXPERIMENTS[experiment].data, *SETS}:
        raise InputError(f"--data {name} is unknown here. {experiment} reads: {read}.")


def _notes(study: Study, findings: Findings) -> list[str]:
    most = max(findings.seeds)
    seeds = "Seed 0" if most == 1 else f"Seeds 0 to {most - 1}"
    if len(findings.seeds) > 1:
        seeds += f" (0 to {min(findings.seeds) - 1} for the large models)"
    interval = " ± is a 95% interval over the seeds." if most > 1 else ""
    return [
        f"{seeds}, at {study.scale} scale, on {describe(study.world.device)}, "
        f"in {study.cache.seconds / 60:.1f} minutes.{interval}",
        *(f"- Verdict on {verdict}" for verdict in findings.verdicts),
        *(f"- Not measured: {note}" for note in study.not_measured),
        *(f"- Departure: {note}" for note in study.departures),
    ]


def _save(result: Reproduction, experiment: str, findings: Findings) -> None:
    files = {result.path / f"{name}.png": png(figure) for name, figure in findings.figures.items()}
    parts = [f"# {experiment}", f"The claim: {EXPERIMENTS[experiment].claim}.", result.table.markdown()]
    parts += [
        result.notes[0],
        "\n".join(result.notes[1:]),
        *(f"![{path.stem}]({path.name})" for path in files),
    ]
    replace_files(files | {result.path / "results.md": ("\n\n".join(parts) + "\n").encode()})
