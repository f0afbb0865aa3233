"""The samples of one acquisition attempt, and least squares on their regressors."""

import numpy as np
from scipy import linalg

from tapwise.ops import Array
from tapwise.tasks.equalize.layout import TapLayout

_RIDGE = 1e-4  # of the input power; bounds the weights at frequencies that carry nothing


class LeastSquares:
    """Ridge regression on the columns of ``regressors``, whose Gram matrix is factored once.

    Attributes
    ----------
    whitening
        The matrix that makes the columns of ``regressors @ whitening`` orthonormal in the mean.
    leverage
        The mean weight of a row's own target in its fitted value.
    """

    def __init__(self, regressors: Array) -> None:
        self.regressors, (count, size) = regressors, regressors.shape
        name = "herk" if np.iscomplexobj(regressors) else "syrk"
        gram = linalg.get_blas_funcs(name, [regressors])(1 / count, regressors.T).conj()
        factor = linalg.cholesky(gram + _RIDGE * np.eye(size), check_finite=False)
        inverse = linalg.solve_triangular(factor, np.eye(size), check_finite=False)
        self.whitening = inverse.astype(regressors.dtype)
        self.leverage = float(size - _RIDGE * np.linalg.norm(inverse) ** 2) / count

    def correlate(self, targets: Array) -> Array:
        """Return the mean product of the whitened regressors' conjugates with ``targets``."""
        products = targets.T.conj().astype(self.regressors.dtype) @ self.regressors
        return (products @ self.whitening).conj().T / len(self.regressors)

    def solve(self, targets: Array) -> Array:
        return self.whitening @ self.correlate(targets)


class Window:
    """Unit-power ``samples`` around ``symbol_count`` symbols, the first at index ``margin``."""

    def __init__(self, samples: Array, margin: int, symbol_count: int, oversampling: int) -> None:
        self.samples, self.margin = samples, margin
        self.symbol_count, self.oversampling = symbol_count, oversampling
        self._solvers: dict[TapLayout, LeastSquares] = {}

    def create_layout(self, taps: int) -> TapLayout:
        return TapLayout(taps, len(self.samples), self.oversampling)

    def get_symbol_spaced(self) -> Array:
        """Return a row of one sample per symbol for each channel and sampling phase."""
        samples = self.samples[:, self.margin :][:, : self.symbol_count * self.oversampling]
        return np.vstack(
            [samples[:, phase :: self.oversampling] for phase in range(self.oversampling)]
        )

    def build_regressors(self, layout: TapLayout, targets: Array | None = None) -> Array:
        """Return the regressor of each symbol. Decision feedback takes the earlier ``targets``."""
        start, stop = layout.get_sample_range(self.symbol_count)
        samples = self.samples[:, self.margin + start : self.margin + stop]
        feedback = np.zeros(0) if targets is None else np.pad(targets, (layout.frame_count + 1, 0))
        return layout.build_regressors(
            layout.build_delay_line(samples, feedback), self.symbol_count
        )

    def get_solver(self, layout: TapLayout, targets: Array | None = None) -> LeastSquares:
        """Return the solver of ``layout``, which the outputs share unless it has feedback."""
        if layout.has_feedback:
            return LeastSquares(self.build_regressors(layout, targets))
        if layout not in self._solvers:
            self._solvers[layout] = LeastSquares(self.build_regressors(layout))
        return self._solvers[layout]
