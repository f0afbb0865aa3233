"""The description of the partitioned frequency-domain filter."""

from dataclasses import dataclass

from tapwise import limits
from tapwise.algorithms.base import Algorithm
from tapwise.validation import require_in_range, require_integer, require_non_negative


@dataclass(frozen=True, kw_only=True)
class FrequencyDomain(Algorithm):
    """See `tapwise.fdaf`."""

    step: float = 0.8
    block: int | None = None
    eps: float | None = None

    def __post_init__(self) -> None:
        require_in_range(0, 2, "()", step=self.step)
        if self.block is not None:
            require_integer(1, limits.MAX_FREQUENCY_BLOCK, block=self.block)
        if self.eps is not None:
            require_non_negative(eps=self.eps)


def fdaf(
    *, step: float = 0.8, block: int | None = None, eps: float | None = None
) -> FrequencyDomain:
    """Partitioned frequency-domain filter: for long responses, and coloured input.

    Once per block, ``w += step * IFFT(conj(X) E / (energy + eps))`` for each partition, constrained
    to its taps (the multidelay filter of Soo and Pang, 1990). ``energy`` is what
    ``inputs * taps + block`` samples would hold at the input's recent power in that bin.
    The output has no latency, whatever the length of a call.

    Parameters
    ----------
    step
        Between 0 and 2. Near 1 is fastest; smaller is more precise. The default has about the
        misadjustment of `tapwise.nlms` at its default of 0.5.
    block
        Samples between updates, and taps in a partition. Longer is cheaper, and shorter tracks
        changes faster. By default it is the first power of two from half the taps.
    eps
        Regularisation, added to the energy in each bin. By default it scales with the error in
        that bin, so that the filter does not fit noise in pauses and unexcited bands, and covers
        the sidelobes of spectral peaks, so that it stays stable on tones.
    """
    return FrequencyDomain(step=step, block=block, eps=eps)
