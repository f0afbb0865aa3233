"""The errors that tapwise raises deliberately. Each message names the cause and the remedy."""


class TapwiseError(Exception):
    """Base class of every error that tapwise raises deliberately."""


class ParameterError(TapwiseError, ValueError):
    """An argument is out of range, or is incompatible with another."""


class DataError(TapwiseError, ValueError):
    """A signal or a file cannot be used as it is."""


class DivergenceError(TapwiseError, ArithmeticError):
    """The weights grew without bound. ``sample`` is the index of that sample in the call."""

    def __init__(
        self, message: str, sample: int = 0, member: int | tuple[int, ...] | None = None
    ) -> None:
        super().__init__(message)
        self.sample = sample
        self.member = member  # the index of the filter that diverged, in a batch
