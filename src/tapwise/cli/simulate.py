"""``tapwise simulate``: run a study file, print its table and write its results."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tapwise import plot, theory
from tapwise.cli import terminal
from tapwise.cli.outputs import Force, stage_outputs
from tapwise.errors import ParameterError
from tapwise.io.results import save_results, write_curves
from tapwise.io.study_files import read_study
from tapwise.studies import DivergenceWarning, Measure, Study, Sweep

PLOTTED_MEASURES: tuple[Measure, ...] = ("msd", "emse")
FIGURE_FORMATS = ("png", "svg", "pdf")
FIGURE_DPI = 200
CONNECT_TIMEOUT_S = 10


def simulate(
    study: Path,
    /,
    *,
    out: Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    force: Force = False,
) -> None:
    """Compare algorithms in a Monte Carlo study.

    Parameters
    ----------
    study
        A TOML file with a scenario, and the algorithms or the sweep to run on it.
    out
        The output directory for the figures, the curves as CSV, and a result file.
    workers
        Threads to use; by default one for each core.
    scheduler
        The address of a Dask scheduler, whose workers then run the trials.
    """
    study_file = read_study(study)
    for note in study_file.notes:
        terminal.print_note(note)
    figures = [
        f"{measure}.{extension}" for measure in PLOTTED_MEASURES for extension in FIGURE_FORMATS
    ]
    paths = [out / name for name in ("results.npz", "curves.csv", *figures)] if out else []
    with stage_outputs(paths, force=force, inputs=study_file.files) as temporary_paths:
        with (
            _connect_cluster(scheduler) as executor,
            terminal.show_progress("Simulating") as progress,
            warnings.catch_warnings(action="ignore", category=DivergenceWarning),  # in the table
        ):
            result = study_file.run(workers=workers, executor=executor, progress=progress)
        _print_study(result, study_file.level_db)
        if temporary_paths:
            save_results(result, temporary_paths[0])
            write_curves(result, temporary_paths[1])
            _save_figures(result, temporary_paths[2:])
    terminal.print_note(
        f"Wrote {out}" if out else "Add --out DIRECTORY for figures, curves and results."
    )


@contextmanager
def _connect_cluster(address: str | None) -> Iterator[Any]:
    """Yield a Dask client for the scheduler at ``address``, or None without an address."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client

        client = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except ImportError:
        raise ParameterError("--scheduler needs Dask: pip install distributed") from None
    except (OSError, ValueError) as error:
        raise ParameterError(f"no Dask scheduler answers at {address!r}: {error}") from None
    with client:
        if not client.nthreads():
            terminal.print_note("The scheduler has no workers yet; waiting for one.")
            client.submit(int).result()  # a task also makes an adaptive cluster scale up
        yield client


def _print_study(result: Study, level_db: float | None) -> None:
    heading, *rows = result.table(level_db=level_db)
    terminal.print_line(result.caption, style="bold")
    terminal.print_table(heading, rows)
    if any(curve.diverged for curve in result.values()):
        terminal.print_line(
            "Diverged trials are excluded from the curves; a smaller step avoids them."
        )


def _save_figures(result: Study, paths: list[Path]) -> None:
    """Plot each measure and save it to the ``paths`` whose stem is the measure's name."""
    models = {} if isinstance(result, Sweep) else _predict_curves(result)
    for measure in PLOTTED_MEASURES:
        if isinstance(result, Sweep):
            ax = plot.sweep(result, measure=measure)
        else:
            ax = plot.learning_curves(result, measure=measure, models=models)
        for path in paths:
            if path.stem == measure:
                ax.figure.savefig(path, dpi=FIGURE_DPI)  # type: ignore[union-attr]


def _predict_curves(result: Study) -> dict[str, theory.Prediction]:
    """Compute the theoretical learning curve of each algorithm that has a model."""
    models = {}
    for label, curve in result.items():
        with suppress(theory.NoModelError):
            models[label] = theory.learning_curve(curve.algorithm, result.scenario)
    if models:
        terminal.print_note(f"The figures show the model of {', '.join(models)}.")
    return models
