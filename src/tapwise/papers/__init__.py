"""Reproductions of four papers: their experiments, and verdicts computed from the results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tapwise.errors import ParameterError
from tapwise.papers import aclmk, cim_pnmcc, combination, leaky_l0
from tapwise.papers.experiments import Claim, ExperimentResult, ExperimentRunner, Paper
from tapwise.validation import suggest_name

PAPERS = frozendict(
    {
        "cim-pnmcc": cim_pnmcc.PAPER,
        "aclmk": aclmk.PAPER,
        "combination": combination.PAPER,
        "leaky-l0": leaky_l0.PAPER,
    }
)


@dataclass(frozen=True)
class Reproduction:
    """The results of all experiments of one paper."""

    name: str
    paper: Paper
    results: tuple[ExperimentResult, ...]

    @property
    def claims(self) -> list[Claim]:
        return [claim for result in self.results for claim in result.claims]


def validate_paper_names(names: Sequence[str]) -> None:
    for name in names:
        if name not in PAPERS:
            raise ParameterError(f"there is no paper {name!r}; {suggest_name(name, PAPERS)}")


def reproduce_papers(
    names: Sequence[str], runner: ExperimentRunner, progress: Callable[[float], None] | None = None
) -> list[Reproduction]:
    """Run every experiment of the papers in ``names``; ``progress`` gets the completed fraction."""
    validate_paper_names(names)
    jobs = [(name, experiment) for name in names for experiment in PAPERS[name].experiments]
    results: dict[str, list[ExperimentResult]] = {name: [] for name in names}
    for completed_count, (name, experiment) in enumerate(jobs, start=1):
        results[name].append(experiment(runner))
        if progress:
            progress(completed_count / len(jobs))
    return [Reproduction(name, PAPERS[name], tuple(results[name])) for name in results]
