"""The one HTML page that every report fills in. All text is escaped, and figures are embedded."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from io import BytesIO

import soundfile
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from tapwise.ops import Array
from tapwise.version import __version__


@dataclass(frozen=True)
class TableBlock:
    """Cells are shown as ``str`` gives them, so format numbers first."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Highlights:
    """The headline figures, as formatted values by label."""

    values: dict[str, str]


@dataclass(frozen=True)
class FigureBlock:
    figure: Figure
    caption: str

    def encode_base64(self) -> str:
        png = BytesIO()
        self.figure.savefig(png, format="png", metadata={"Software": None})
        return b64encode(png.getvalue()).decode()


@dataclass(frozen=True)
class AudioBlock:
    """A player for each labelled signal, shaped (channels, samples) and within ±1."""

    signals: dict[str, Array]
    sample_rate: int

    def encode_base64(self, label: str) -> str:
        flac = BytesIO()
        soundfile.write(flac, self.signals[label].T, self.sample_rate, format="FLAC")
        return b64encode(flac.getvalue()).decode()


@dataclass(frozen=True)
class Section:
    """A heading, left out if empty, over blocks in order. A string is a paragraph."""

    heading: str
    blocks: Sequence[str | TableBlock | Bullets | Highlights | FigureBlock | AudioBlock]


def render_page(title: str, sections: Iterable[Section], *, subtitle: str = "") -> str:
    """The whole page, to be written as UTF-8."""
    environment = Environment(
        loader=PackageLoader("tapwise.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    template = environment.get_template("page.html")
    return template.render(title=title, subtitle=subtitle, sections=sections, version=__version__)
