"""Builds the engine that runs an algorithm, for one filter or a batch."""

from importlib import import_module

from tapwise import algorithms
from tapwise.algorithms import Algorithm, Convex, Expanded
from tapwise.algorithms.base import LINEAR
from tapwise.algorithms.linear_phase import Symmetric
from tapwise.algorithms.wrappers import Subband, TransformDomain
from tapwise.engines.members import MemberLoop
from tapwise.engines.plan import Engine, FilterLayout
from tapwise.engines.stream import StreamEngine
from tapwise.engines.symmetric import FoldingEngine, fold_layout, fold_weights
from tapwise.engines.wrappers import Centring, ConvexMixer, Expansion, split_weights
from tapwise.ops import Array
lazy from tapwise.engines.interpreted import InterpretedEngine
lazy from tapwise.engines.lanes import LaneEngine, compile_batch_loop
lazy from tapwise.engines.transform_domain import TimeDomainView, transform_weights

# The module whose ``build_plan`` serves each description, imported only when it is needed.
_MODULES: dict[type[Algorithm], str] = {
    algorithms.AffineProjection: "apa",
    algorithms.FrequencyDomain: "fdaf",
    algorithms.Gradient: "gradient.builder",
    algorithms.LatticeLeastSquares: "lattice",
    algorithms.RecursiveLeastSquares: "rls",
    algorithms.SparseBayes: "bayes",
    Subband: "subband",
    TransformDomain: "transform_domain",
}


def create_engine(
    algorithm: Algorithm, layout: FilterLayout, weights: Array, threads: int = 1
) -> Engine:
    """Return a new engine with ``weights`` shaped (taps, rows), or (members, taps, rows).

    A batch runs on at most ``threads`` threads.
    """
    member_shape = weights.shape[:-2]
    if isinstance(algorithm, Expanded):
        expanded = layout._replace(channels=layout.channels * len(algorithm.terms))
        engine = create_engine(algorithm.inner, expanded, weights, threads)
        if algorithm.dc:
            engine = Centring(engine, expanded.channels, layout.dtype, member_shape)
        is_linear = algorithm.terms == LINEAR
        return engine if is_linear else Expansion(engine, algorithm.terms, member_shape)
    if isinstance(algorithm, Convex):
        pair = algorithm.first, algorithm.second
        rows = [_get_weight_rows(item, algorithm, layout.channels) for item in pair]
        engines = [
            create_engine(inner, layout, inner_weights, threads)
            for inner, inner_weights in zip(pair, split_weights(weights, rows), strict=True)
        ]
        return ConvexMixer(algorithm, engines, rows, member_shape)
    if type(algorithm) in _MODULES:
        return _create_compiled_engine(algorithm, layout, weights, threads)
    if member_shape:  # the remaining engines have no batched form
        return MemberLoop([create_engine(algorithm, layout, member) for member in weights])
    if isinstance(algorithm, Symmetric):
        inner = create_engine(algorithm.inner, fold_layout(layout), fold_weights(weights))
        return FoldingEngine(inner, layout)
    return InterpretedEngine(algorithm, layout, weights)


def _create_compiled_engine(
    algorithm: Algorithm, layout: FilterLayout, weights: Array, threads: int
) -> Engine:
    module = import_module(f"tapwise.engines.{_MODULES[type(algorithm)]}")
    plan = module.build_plan(algorithm, layout)
    if isinstance(algorithm, TransformDomain):
        return TimeDomainView(StreamEngine(plan, layout, transform_weights(weights), threads))
    if weights.ndim == 3 and (loop := compile_batch_loop(algorithm, plan, layout, len(weights))):
        return LaneEngine(loop, weights, threads)
    return StreamEngine(plan, layout, weights, threads)


def _get_weight_rows(inner: Algorithm, combination: Algorithm, channels: int) -> list[int]:
    """Return the indices of the weight rows of ``inner`` among those of ``combination``."""
    starts = (combination.basis.index(term) * channels for term in inner.basis)
    return [start + channel for start in starts for channel in range(channels)]
