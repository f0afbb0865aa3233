"""The ``tapwise`` command: arguments to calls, and failures to one clear line.

A command is a function in the module of its name, imported only when it runs. It prints through
`terminal`, writes through `outputs`, raises `TapwiseError` on bad input, and may return a status.
"""

import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from tapwise.cli import terminal
from tapwise.errors import TapwiseError
from tapwise.version import __version__

COMMANDS = {
    "demo": "See what tapwise does. Needs no files.",
    "identify": "Find the impulse response from an input x to an output d.",
    "cancel": "Remove from a signal what a reference explains, or hum, or noise around tones.",
    "echo": "Remove a loudspeaker's echo from a microphone recording.",
    "equalize": "Recover the symbols of a PSK, QAM or PAM signal.",
    "simulate": "Compare algorithms in a Monte Carlo study.",
    "reproduce": "Rerun the experiments of a paper and test its claims.",
    "algorithms": "List the algorithms and their settings.",
    "compile": "Compile ahead of time, so that the first run is fast.",
}
FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    # Being terminated then unwinds like Ctrl-C, which removes half-written files.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _build_app()(arguments) or 0
    except CycloptsError as error:
        return _report_failure(" ".join(str(error).split()), BAD_USAGE)
    except TapwiseError as error:
        return _report_failure(str(error))
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        return _report_failure(f"{prefix}{error.strerror or error}")
    except MemoryError:
        return _report_failure(
            "out of memory; try fewer taps, fewer channels or a shorter recording"
        )
    except KeyboardInterrupt:
        return _report_failure("interrupted", INTERRUPTED)
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        return _report_failure(f"internal error, {error!r:.300}; set PYTHONDEVMODE=1 to see where")
    finally:
        signal.signal(signal.SIGTERM, previous)


def _build_app() -> App:
    app = App(
        name="tapwise",
        help="Adaptive filtering: learn a system from its input and output, or cancel it.",
        version=__version__,
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
    )
    for index, (name, summary) in enumerate(COMMANDS.items()):
        app.command(f"tapwise.cli.{name}:{name}", help=summary, sort_key=index)
    return app


def _report_failure(message: str, status: int = FAILED) -> int:
    terminal.print_note(f"tapwise: {message}", style="red")
    return status
