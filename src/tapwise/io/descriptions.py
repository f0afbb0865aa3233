"""Algorithms and scenarios as plain JSON data, and back. Only known classes are ever built."""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from tapwise import algorithms
from tapwise.errors import DataError
from tapwise.parts import followers, gains, losses, penalties, steps
from tapwise.scenarios import Scenario, signals, systems

# These tags are part of the file format: they stay as they are when a class is renamed or moved.
_CLASSES_BY_TAG: dict[str, type] = {
    "algorithms.SparseBayes": algorithms.SparseBayes,
    "algorithms.FrequencyDomain": algorithms.FrequencyDomain,
    "algorithms.Gradient": algorithms.Gradient,
    "algorithms.AffineProjection": algorithms.AffineProjection,
    "algorithms.RecursiveLeastSquares": algorithms.RecursiveLeastSquares,
    "algorithms.LatticeLeastSquares": algorithms.LatticeLeastSquares,
    "algorithms.Convex": algorithms.Convex,
    "algorithms.Expanded": algorithms.Expanded,
    "algorithms.Subband": algorithms.Subband,
    "algorithms.TransformDomain": algorithms.TransformDomain,
    "algorithms.Symmetric": algorithms.Symmetric,
    "followers.ErrorScale": followers.ErrorScale,
    "followers.InputLevel": followers.InputLevel,
    "followers.TapNoise": followers.TapNoise,
    "followers.RelativeRate": followers.RelativeRate,
    "followers.PerPeak": followers.PerPeak,
    "followers.SparsenessFloor": followers.SparsenessFloor,
    "gains.Uniform": gains.Uniform,
    "gains.Proportionate": gains.Proportionate,
    "gains.MuLaw": gains.MuLaw,
    "gains.BlockProportionate": gains.BlockProportionate,
    "gains.Blended": gains.Blended,
    "gains.LargestInputs": gains.LargestInputs,
    "gains.Sequential": gains.Sequential,
    "losses.Squared": losses.Squared,
    "losses.Absolute": losses.Absolute,
    "losses.Fourth": losses.Fourth,
    "losses.Kurtosis": losses.Kurtosis,
    "losses.Correntropy": losses.Correntropy,
    "losses.GeneralizedCorrentropy": losses.GeneralizedCorrentropy,
    "losses.Huber": losses.Huber,
    "losses.LogCosh": losses.LogCosh,
    "losses.ErrorEntropy": losses.ErrorEntropy,
    "penalties.Leak": penalties.Leak,
    "penalties.L1": penalties.L1,
    "penalties.LogSum": penalties.LogSum,
    "penalties.L0": penalties.L0,
    "penalties.CorrentropyMetric": penalties.CorrentropyMetric,
    "penalties.PacedMetric": penalties.PacedMetric,
    "penalties.PacedL0": penalties.PacedL0,
    "steps.Constant": steps.Constant,
    "steps.Normalized": steps.Normalized,
    "steps.SelfRegularized": steps.SelfRegularized,
    "steps.ErrorControlled": steps.ErrorControlled,
    "steps.Bounded": steps.Bounded,
    "steps.NormalizedErrorControlled": steps.NormalizedErrorControlled,
    "signals.Autoregressive": signals.Autoregressive,
    "signals.Gaussian": signals.Gaussian,
    "signals.SpeechLike": signals.SpeechLike,
    "signals.Burst": signals.Burst,
    "signals.Recording": signals.Recording,
    "signals.AlphaStable": signals.AlphaStable,
    "signals.Binary": signals.Binary,
    "signals.Impulsive": signals.Impulsive,
    "signals.Uniform": signals.Uniform,
    "systems.Drifting": systems.Drifting,
    "systems.Fading": systems.Fading,
    "systems.Switching": systems.Switching,
    "systems.G168": systems.G168,
    "systems.DecayingEcho": systems.DecayingEcho,
    "systems.Fixed": systems.Fixed,
    "systems.WidelyLinear": systems.WidelyLinear,
    "systems.BlockSparse": systems.BlockSparse,
    "systems.Dense": systems.Dense,
    "systems.Sparse": systems.Sparse,
    "Scenario": Scenario,
}
_TAGS_BY_CLASS = {kind: tag for tag, kind in _CLASSES_BY_TAG.items()}
_USER_TAG_PREFIX = "user."


def serialize(value: Any) -> Any:
    if is_dataclass(value):
        items = {field.name: getattr(value, field.name) for field in fields(value) if field.init}
        return {"@": _get_tag(type(value))} | {
            name: serialize(item) for name, item in items.items()
        }
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, complex):
        return {"@": "complex", "real": value.real, "imag": value.imag}
    return [serialize(item) for item in value] if isinstance(value, tuple | list) else value


def deserialize(data: Any, extra_classes: Iterable[type] = ()) -> Any:
    """Rebuild what `serialize` gave. Users' own parts must be among ``extra_classes``."""
    known = (
        _CLASSES_BY_TAG | {"complex": complex} | {_get_tag(kind): kind for kind in extra_classes}
    )

    def build(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(build, item))
        if not isinstance(item, dict):
            return item
        tag = str(item.get("@"))
        if tag.startswith(_USER_TAG_PREFIX) and tag not in known:
            name = tag.removeprefix(_USER_TAG_PREFIX)
            raise DataError(f"it uses your own class {name}; load it with parts=[{name}]")
        if tag not in known:
            raise DataError(f"this version of tapwise knows no {tag!r:.60}; try a newer one")
        return known[tag](**{name: build(each) for name, each in item.items() if name != "@"})

    try:
        return build(data)
    except (TypeError, RecursionError) as error:
        raise DataError(f"its description is damaged: {error}") from None


def _get_tag(kind: type) -> str:
    return _TAGS_BY_CLASS.get(kind, _USER_TAG_PREFIX + kind.__name__)
