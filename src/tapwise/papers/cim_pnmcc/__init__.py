"""Li et al. (2018): proportionate correntropy with a correntropy-induced attractor."""

from tapwise.papers.cim_pnmcc import echo_paths, extensions, sparse_systems
from tapwise.papers.experiments import Paper

PAPER = Paper(
    title="A Proportionate Normalized Maximum Correntropy Criterion Algorithm with Correntropy "
    "Induced Metric Constraint for Identifying Sparse Systems",
    source="Li et al. (2018)",
    availability="The text was available, but not its plots or its speech recording.",
    our_choices=(
        "A kernel width of 1, and an attraction width of 0.02, which the paper never gives.",
        "Active taps of equal size at random indices, 3000 samples and 200 trials.",
        "The two echo paths, which have the paper's sparseness, and the speech-like input.",
        "A sharpness of 10 for RZA-MCC, and a regulariser of 0.01 where the paper gives none.",
        "The reduced-complexity form, the linear-phase filter and the error-entropy filters.",
    ),
    errata=(
        "The printed kernel width of 1000 removes the robustness to impulses.",
        "The attractor's exponent is printed with the norm of all the weights, which switches it "
        "off as soon as one tap is large. It must be taken tap by tap.",
        "The gains are defined to sum to 1, but analysed as if they summed to the number of taps. "
        "The printed step bound is therefore far too large: keep the step below 2.",
        "The noise's 0.01 and 20 are called variances. As standard deviations they would come "
        "near the claimed MSD of 1e-4.",
        "The regressor is printed two samples too long. We read the regulariser as the input's "
        "variance over the number of taps.",
    ),
    experiments=(
        sparse_systems.vary_sparsity,
        sparse_systems.compare_convergence_times,
        sparse_systems.vary_kernel_width,
        sparse_systems.compare_attractor_forms,
        sparse_systems.exceed_step_bound,
        sparse_systems.vary_step,
        sparse_systems.vary_attraction,
        echo_paths.compare_on_echo_paths,
        echo_paths.compare_on_speech,
        echo_paths.compare_gain_rules,
        extensions.vary_refresh_interval,
        extensions.constrain_linear_phase,
        extensions.compare_with_error_entropy,
        extensions.compare_lms_family,
    ),
)
