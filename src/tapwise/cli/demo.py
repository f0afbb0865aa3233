"""``tapwise demo``."""

from pathlib import Path

from tapwise.cli import terminal
from tapwise.cli.outputs import Force, stage_outputs
lazy from tapwise.report.demo import METRIC_DEFINITION, SCENARIO_DESCRIPTION, TITLE, Demo

_DEFAULT_DIRECTORY = Path("tapwise-demo")
_HEAD_BYTES = 1024  # within which a PNG and a page each state their title


def demo(*, out: Path = _DEFAULT_DIRECTORY, force: Force = False) -> None:
    """See what tapwise does: four filters learn an echo through impulsive noise. Needs no files.

    Parameters
    ----------
    out
        The directory for the figure and the report. Those of an earlier demo are replaced.
    """
    files = [out / "demo.png", out / "demo.html"]
    is_earlier_demo = all(_has_title(file, TITLE) for file in files if file.is_file())
    with stage_outputs(files, force=force or is_earlier_demo) as (image, page):
        with terminal.show_progress("Running (the first run also compiles)") as progress:
            result = Demo.run(progress)
        figure = result.draw_figure()
        figure.savefig(image, format="png", metadata={"Title": TITLE})
        page.write_text(result.render_page(figure), encoding="utf-8")
    table = result.build_table()
    terminal.print_summary([("Demo", SCENARIO_DESCRIPTION)])
    terminal.print_line()
    terminal.print_table(table.columns, [list(map(str, row)) for row in table.rows])
    terminal.print_line()
    terminal.print_summary([("Note", METRIC_DEFINITION), ("Wrote", ", ".join(map(str, files)))])


def _has_title(file: Path, title: str) -> bool:
    with file.open("rb") as stream:
        return title.encode() in stream.read(_HEAD_BYTES)
