"""The state of the sparse Bayesian filter, and its packing into arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tapwise.engines.lattice_stages import LatticeSignals, allocate_stages
from tapwise.engines.plan import FilterLayout, SampleBlock
from tapwise.jit.vectors import CACHE_LINE
from tapwise.ops import Array

MAX_WHITENER_ORDER = 32  # also the length of a ring buffer, so a power of two

_SCALAR_NAMES = (  # in the order in which they are saved
    "sample_count",  # samples adapted on
    "pending_count",  # those not yet added to the posterior
    "input_level",  # long-term mean of the regressor's energy
    "target_level",  # long-term power of d, with impulses clipped
    "regressor_energy",  # of the latest sample
    "error_power",  # robust short-term power of the output error
    "noise_variance",  # in the whitened d
    "density",  # the fraction of taps that are active
    "clustering",  # correlation between the activities of adjacent taps, from 0 to 1
    "slab_variance",  # prior variance of an active tap
    "mean_square",  # of all taps
    "forecast_correlation",  # this block's sum of clipped error times forecast error
    "forecast_correlation_power",  # the sum of the squares of those products
    "cusum",  # the statistic of the path-change test
    "cusum_age",  # samples since it was 0
    "process_noise",  # the variance added to each tap in each block
    "drift_persistence",  # smoothed ratio of process noise to variance reduction, from 0 to 1
    "log_odds",  # that the weights predict d better than zero does
    "output_gain",  # those odds as a probability
    "tracker_log_odds",  # log-likelihood of the tracker minus that of the posterior mean
    "uses_averaged_tracker",  # 1 while the averaged tracker gives the weights, otherwise 0
    "uses_raw_tracker",  # 1 while the tracker itself gives the weights, otherwise 0
    "tracker_step",
    "tracker_precision",  # the inverse of its error power
    "selected_error_energy",  # a leaky sum, for the posterior mean or the averaged tracker
    "tracker_error_energy",  # likewise for the tracker itself
    "difference_level",  # robust short-term power of the first difference of x
    "difference_peak",  # its peak, which decays over a filter length
    "difference_mean",  # its long-term mean
    "pending_difference",  # its sum over this block
    "spectral_spread",  # of x: its mean power times its mean inverse power over frequency
    "refined_count",  # 1 + the samples in the least-squares refinement; 0 while it is stopped
    "trial_start",  # the sample count from which it may start again
)
SCALARS = np.dtype([(name, float) for name in _SCALAR_NAMES])


class BayesConfig(NamedTuple):
    block_length: int  # samples between posterior updates; a power of two
    refit_interval: int  # samples between whitener fits; a larger power of two
    whitener_order: int
    min_power: float  # the smallest power or variance that is safe from underflow in the dtype
    max_power: float  # its inverse
    max_slab_growth: float  # per block
    peak_decay: float  # per sample, of "difference_peak"
    lattice_signals: LatticeSignals  # scratch, as is the next
    lattice_scratch: Array


class RefinementState(NamedTuple):
    coefficients: Array  # of the lattice, as are the energies
    energies: Array
    base: Array  # the weights when the lattice started
    targets: Array  # d over the current refit interval, with impulses clipped


class BayesState(NamedTuple):
    config: BayesConfig
    scalars: Any  # a record of SCALARS
    size: int  # weight count
    stride: int  # channel count
    # Per tap, in the filter's dtype.
    mean: Array  # of the posterior
    variance: Array
    gradient: Array  # a leaky sum, which forecasts the error after a path change
    tracker: Array  # weights of an NLMS filter on the unwhitened signals
    averaged_tracker: Array
    prior_scale: Array  # 1 / channel_power
    channel_power: Array  # of the tap's input channel, relative to the mean over channels
    # Per tap, in double precision, because each block's relative contribution tends to zero.
    precision: Array  # of the Gaussian likelihood
    information: Array  # the likelihood's mean times its precision
    trend: Array  # a leaky sum of the changes of the mean
    activity: Array  # posterior probability of being active; padded by `stride` at each end
    second_moment: Array  # padded likewise
    prior_activity: Array
    prior_variance: Array  # if active
    # Per sample of the update block.
    scaled_errors: Array  # inlier probability * error / error variance
    clipped_errors: Array  # normalised to unit variance
    error_precisions: Array  # inlier probability / error variance
    pending_steps: Array  # update factors not yet applied to the mean and to the tracker
    # The whitener.
    whitened: Array  # the input, newest first like the delay line
    coefficients: Array  # of the prediction-error filter
    autocorrelation: Array
    clean_targets: Array  # ring buffer of past d, with outliers replaced
    channel_energy: Array
    refinement: RefinementState


def allocate_state(layout: FilterLayout, config: BayesConfig) -> dict[str, Array]:
    """Return the zeroed arrays of a `BayesState`, in the order that `unpack_state` takes them."""
    dtype, real_dtype = layout.dtype, np.finfo(layout.dtype).dtype
    double_dtype = np.promote_types(dtype, float)
    width = CACHE_LINE // real_dtype.itemsize  # the same on every CPU, so saved state is portable
    size, stride = layout.size, layout.channels

    def allocate_rows(count: int, length: int, row_dtype: DTypeLike) -> Array:
        return np.zeros((count, -(-length // width) * width), row_dtype)

    coefficients, energies = allocate_stages(layout.taps, dtype)
    return {
        "scalars": np.zeros(1, SCALARS).view(float),
        "filters": allocate_rows(5, size, dtype),
        "scales": allocate_rows(3, size + width, real_dtype),
        "evidence": allocate_rows(2, size, double_dtype),
        "beliefs": allocate_rows(5, size + 2 * stride + width, float),
        "errors": np.zeros((3, config.block_length), dtype),
        "certainties": np.zeros(config.block_length, real_dtype),
        "whitened": np.zeros(size + config.refit_interval * stride + width, dtype),
        "whitener": np.zeros((3, MAX_WHITENER_ORDER + 1), double_dtype),
        "channel_energy": np.zeros(stride),
        "lattice_coefficients": coefficients,
        "lattice_energies": energies,
        "lattice_targets": np.zeros(config.refit_interval, double_dtype),
    }


def unpack_state(run: Callable[[SampleBlock, Array, BayesState], None]) -> Callable[..., None]:
    """Wrap `run` as a plan's loop. Rows share arrays because each argument slows a call."""

    def run_packed(
        block: SampleBlock, weights: Array, scalars: Array, filters: Array, scales: Array,
        evidence: Array, moments: Array, errors: Array, error_precisions: Array, whitened: Array,
        whitener: Array, channel_energy: Array, lattice_coefficients: Array,
        lattice_energies: Array, lattice_targets: Array, config: BayesConfig,
    ) -> None:  # fmt: skip
        refinement = RefinementState(
            lattice_coefficients, lattice_energies, filters[4], lattice_targets
        )
        state = BayesState(
            config, scalars.view(SCALARS)[0], block.size, block.stride,
            mean=filters[0], gradient=filters[1], tracker=filters[2], averaged_tracker=filters[3],
            variance=scales[0], prior_scale=scales[1], channel_power=scales[2],
            information=evidence[0], trend=evidence[1],
            precision=moments[0], activity=moments[1], second_moment=moments[2],
            prior_activity=moments[3], prior_variance=moments[4],
            scaled_errors=errors[0], clipped_errors=errors[1], pending_steps=errors[2],
            coefficients=whitener[0], autocorrelation=whitener[1], clean_targets=whitener[2],
            error_precisions=error_precisions, whitened=whitened, channel_energy=channel_energy,
            refinement=refinement,
        )  # fmt: skip
        run(block, weights, state)

    return run_packed
