"""The cost per sample of each recipe, in each dtype."""

import inspect
from dataclasses import dataclass
from functools import partial

import tapwise as tw
from benchmarks.harness import Table, fastest
from benchmarks.peers.comparison import make_signals

REQUIRED = {"step": 1e-5, "leak": 1e-4, "attraction": 1e-6, "active": 64}
COLUMNS = (
    (256, "float64"),
    (256, "float32"),
    (256, "complex128"),
    (256, "complex64"),
    (16, "float64"),
)


@dataclass(frozen=True)
class PeakRequestingLoss:
    """Squared loss that requests ``peak``, which selects the sample loop over the look-ahead."""

    def score(self, error, peak):
        return error


SAMPLE_LOOP_NLMS = tw.Gradient(loss=PeakRequestingLoss(), step=tw.nlms().step)


def iter_algorithms():
    yield "nlms, sample loop", SAMPLE_LOOP_NLMS
    for name, recipe in tw.RECIPES.items():
        parameters = inspect.signature(recipe).parameters.values()
        required = {each.name for each in parameters if each.default is each.empty}
        if required <= REQUIRED.keys():
            yield name, recipe(**{key: REQUIRED[key] for key in required})


def measure_nanoseconds(taps, dtype, *algorithms):
    if algorithms[0].needs_complex and "complex" not in dtype:
        return [""] * len(algorithms)
    x, d = make_signals(2000 if algorithms[0] == tw.rls() else 20_000, taps, dtype)
    filters = (tw.Filter(each, taps, dtype=dtype) for each in algorithms)
    return [1e9 * time / len(d) for time in fastest(*(partial(f.process, x, d) for f in filters))]


def measure_refresh_interval():
    """Time CIM-PNMCC with held gains against the exact filter and NLMS."""
    published = {"step": 0.3, "width": 1.0, "attraction": 5e-5, "eps": 0.01}
    rows = []
    for label, settings in ("defaults", {}), ("published", published):
        for taps in 16, 256, 1024:
            filters = (tw.cim_pnmcc(**settings, refresh_interval=interval) for interval in (1, 8))
            nlms, exact, held = measure_nanoseconds(taps, "float64", tw.nlms(), *filters)
            rows.append([label, taps, nlms, exact, held, held / nlms])
    columns = "settings", "taps", "nlms", "exact", "refresh_interval=8", "the last over nlms"
    return Table("CIM-PNMCC with held gains", columns, rows, "Nanoseconds a sample, float64.")


def run():
    yield measure_refresh_interval()
    rows = []
    for name, algorithm in iter_algorithms():
        first, baseline = measure_nanoseconds(*COLUMNS[0], algorithm, SAMPLE_LOOP_NLMS)
        others = (measure_nanoseconds(*column, algorithm)[0] for column in COLUMNS[1:])
        rows.append([name, first, *others, first and first / baseline])
    columns = "recipe", *(f"{taps} {dtype}" for taps, dtype in COLUMNS), "first column over NLMS's"
    yield Table("Every recipe", columns, rows, "Nanoseconds a sample, by taps and dtype.")
