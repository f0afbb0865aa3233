"""The published algorithms by name. `RECIPES` feeds the command line, the docs and the tests."""

from collections.abc import Callable

from tapwise.algorithms import Algorithm
from tapwise.algorithms.bayes import sparse_bayes
from tapwise.algorithms.correntropy import (
    bs_pnmcc,
    cim_pnmcc,
    gmcc,
    mcc,
    mee,
    nmcc,
    pmee,
    pnmcc,
    rza_mcc,
    za_mcc,
)
from tapwise.algorithms.frequency import fdaf
from tapwise.algorithms.least_mean import (
    aclmk,
    aclms,
    gngd,
    huber_lms,
    l0_lms,
    leaky_lms,
    lmf,
    lmk,
    lms,
    log_cosh_lms,
    mmax_lms,
    nlms,
    rza_lms,
    sequential_lms,
    sign_lms,
    vss_l0_llms,
    vss_lms,
    za_llms,
    za_lms,
    za_vss_lms,
)
from tapwise.algorithms.least_squares import apa, apsa, l1_rls, lattice_rls, papa, rls, rmc
from tapwise.algorithms.linear_phase import symmetric
from tapwise.algorithms.proportionate import ipnlms, mpnlms, pnlms, sc_mpnlms, sc_pnlms
from tapwise.algorithms.wrappers import (
    convex,
    memory_polynomial,
    subband,
    transform_domain,
    widely_linear,
    with_dc,
)

__all__ = [  # noqa: RUF022  (family by family, as they are listed to users)
    "sparse_bayes",
    "lms", "nlms", "gngd", "sign_lms", "huber_lms", "log_cosh_lms", "mmax_lms", "sequential_lms",
    "leaky_lms", "za_lms", "rza_lms", "l0_lms", "za_llms",
    "vss_lms", "za_vss_lms", "vss_l0_llms",
    "pnlms", "ipnlms", "mpnlms", "sc_pnlms", "sc_mpnlms",
    "mcc", "gmcc", "za_mcc", "rza_mcc", "nmcc", "pnmcc", "bs_pnmcc", "cim_pnmcc",
    "mee", "pmee",
    "lmf", "lmk", "aclms", "aclmk",
    "rls", "lattice_rls", "rmc", "l1_rls", "apa", "papa", "apsa", "fdaf",
    "convex", "widely_linear", "memory_polynomial", "with_dc", "symmetric",
    "transform_domain", "subband",
]  # fmt: skip

RECIPES: dict[str, Callable[..., Algorithm]] = {name: globals()[name] for name in __all__}
