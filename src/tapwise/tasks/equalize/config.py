"""The validated settings of an equaliser."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from tapwise import limits
from tapwise.algorithms import Gradient
from tapwise.errors import DataError, ParameterError
from tapwise.ops import Array
from tapwise.tasks.equalize.constellation import Constellation
from tapwise.tasks.equalize.layout import TapLayout
from tapwise.validation import (
    convert_samples,
    require_finite,
    require_in_range,
    require_integer,
    require_type,
    suggest_name,
)

type Method = Literal["dd", "cma", "rde", "mma"]
METHODS: tuple[Method, ...] = get_args(Method.__value__)

MIN_ACQUISITION_SYMBOLS = 128
MIN_TRAINING_SYMBOLS = 32  # fewer would match some position of random data


@dataclass(frozen=True, kw_only=True, eq=False)
class EqualizerConfig:
    """The arguments of `Equalizer`, which documents them."""

    constellation: Constellation
    samples_per_symbol: float
    taps: int | None
    training: Array | None  # (outputs, symbols)
    method: Method
    algorithm: Gradient | None
    widely_linear: bool | None
    decision_feedback: bool
    carrier_recovery: bool
    outputs: int | None
    is_real: bool = False  # whether the received signal is; known from its first block

    def __post_init__(self) -> None:
        require_in_range(1, limits.MAX_RESAMPLING_RATIO, samples_per_symbol=self.samples_per_symbol)
        if self.taps is not None:
            require_integer(1, limits.MAX_EQUALIZER_TAPS, taps=self.taps)
        if self.outputs is not None:
            require_integer(1, limits.MAX_EQUALIZER_CHANNELS, outputs=self.outputs)
        if self.algorithm is not None:
            require_type(Gradient, "tw.nlms(), a gradient algorithm", algorithm=self.algorithm)
        if self.method not in METHODS:
            remedy = suggest_name(str(self.method), METHODS)
            raise ParameterError(f"unknown method {self.method!r}; {remedy}")
        if self.training is not None and self.outputs not in (None, len(self.training)):
            raise ParameterError(
                f"training has {len(self.training)} rows but outputs={self.outputs};"
                " pass one row per output"
            )

    @property
    def oversampling(self) -> int:
        """Samples per symbol at the equaliser's input."""
        return 1 if self.samples_per_symbol == 1 else 2

    @property
    def has_carrier(self) -> bool:
        """Whether the carrier phase is tracked."""
        return self.carrier_recovery and not self.is_real

    @property
    def window_length(self) -> int:
        """Symbols per acquisition. The kurtosis estimate's error must stay inside the eye."""
        order = len(self.constellation.points)
        return 4096 if order <= 16 else 8192 if order <= 64 else 16384

    def is_one_dimensional(self, layout: TapLayout) -> bool:
        """Whether the output is real whatever the input, so that its phase shows nothing."""
        return self.is_real or (self.constellation.is_real and layout.is_widely_linear)

    def count_outputs(self, channels: int) -> int:
        return self.outputs or (channels if self.training is None else len(self.training))


def convert_training(training: ArrayLike, constellation: Constellation) -> Array:
    """Return ``training`` as points of ``constellation``, shaped (outputs, symbols)."""
    symbols = np.atleast_2d(convert_samples("training", training, complex))
    require_finite("training", symbols)
    if symbols.ndim > 2 or symbols.shape[1] < MIN_TRAINING_SYMBOLS or not symbols.size:
        raise DataError(
            "training must have shape (symbols,) or (outputs, symbols), with at least"
            f" {MIN_TRAINING_SYMBOLS} symbols, not {np.shape(training)}"
        )
    # The scale is unknown, and the largest training symbol may be on any ring.
    normalized = symbols / (abs(symbols).max() or 1)
    for radius in constellation.radii[::-1]:
        if constellation.contains(np.unique(radius * normalized)):
            return constellation.decide(radius * normalized)
    raise DataError(
        "training has symbols that are not points of the constellation at any scale;"
        " pass the transmitter's own points as constellation"
    )
