"""The description of the sparse Bayesian filter."""

from dataclasses import dataclass

from tapwise.algorithms.base import Algorithm


@dataclass(frozen=True)
class SparseBayes(Algorithm):
    """See `tapwise.sparse_bayes`."""


def sparse_bayes() -> SparseBayes:
    """Sparse Bayesian filter: parameter-free, robust to impulses, and tracks path changes.

    Each tap accumulates a Gaussian likelihood from the whitened signals, and a spike-and-slab prior
    turns that into a weight and a step size. The prior, the noise variance and the process noise
    are estimated online. The weights stay near zero until they predict ``d`` better than zero does.
    """
    return SparseBayes()
