"""Select the channels of a file that are x and d, or name the option that selects them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from tapwise.errors import DataError, ParameterError
from tapwise.io.channels import MAX_LISTED_CHANNELS, Channel, SignalFile
from tapwise.io.time_axis import has_time_or_index_name

type Channels = tuple[Channel, ...]

_CONVENTIONAL_NAMES = {
    "x": {"x", "u", "in", "input", "far", "ref", "reference", "tx", "excitation", "stimulus"},
    "d": {"d", "out", "output", "mic", "primary", "desired", "rx", "response"},
}
_IQ_NAME_PAIRS = (("i", "q"), ("re", "im"), ("real", "imag"), ("real", "imaginary"))


def select_channels(signal_file: SignalFile, selector: str | None, role: str) -> Channels:
    """The channels for `role` (x or d) in a file that holds only that signal."""
    if selector is not None:
        return _resolve_selector(signal_file, selector, role)
    signals = _combine_iq_pairs(signal_file.signals)
    if len(signals) == 1 or signal_file.is_multichannel_signal:
        return signals
    raise DataError(
        f"{signal_file.path} has {len(signals)} signals; say which is {role} with --{role}:"
        f" {_list_channels(signal_file)}"
    )


def select_all_channels(signal_file: SignalFile) -> Channels:
    """Every signal of the file, with I/Q pairs combined."""
    return _combine_iq_pairs(signal_file.signals)


def select_pair(signal_file: SignalFile, x: str | None, d: str | None) -> tuple[Channels, Channels]:
    """The channels for x and for d in one file. `x` and `d` are optional selectors."""
    signals = _combine_iq_pairs(signal_file.signals)
    if len(signal_file.signals) == 1 or (len(signals) == 1 and None in (x, d)):
        time_columns = signal_file.time_columns
        time_clause = (
            f" besides the time or index in {signal_file.describe_channels(*time_columns)}"
            if time_columns
            else ""
        )
        raise DataError(
            f"{signal_file.path} has one signal{time_clause}; give two files, x and then d"
        )
    inputs = () if x is None else _resolve_selector(signal_file, x, "x")
    outputs = () if d is None else _resolve_selector(signal_file, d, "d")
    inputs = inputs or _find_conventional_channel(_exclude_channels(signals, outputs), "x")
    outputs = outputs or _find_conventional_channel(_exclude_channels(signals, inputs), "d")
    remaining = _exclude_channels(signals, inputs + outputs)
    if len(remaining) == 2 and not inputs and not outputs:
        inputs, outputs = remaining[:1], remaining[1:]
    elif len(remaining) == 1:
        inputs, outputs = inputs or remaining, outputs or (remaining if inputs else ())
    if not inputs or not outputs:
        raise DataError(
            f"{signal_file.path} has {len(signals)} signals; choose with --x and --d from"
            f" {_list_channels(signal_file)}"
        )
    if _exclude_channels(inputs, outputs) != inputs:
        raise ParameterError(f"x and d are the same {signal_file.channel_noun}; change --x or --d")
    return inputs, outputs


def _exclude_channels(signals: Channels, excluded: Channels) -> Channels:
    numbers = {number for channel in excluded for number in channel.numbers}
    return tuple(channel for channel in signals if numbers.isdisjoint(channel.numbers))


def _find_conventional_channel(signals: Channels, role: str) -> Channels:
    """The only signal with a conventional name for `role`, or an empty tuple."""
    names = _CONVENTIONAL_NAMES[role]
    matches = tuple(channel for channel in signals if names & _list_aliases(channel))
    return matches if len(matches) == 1 else ()


def _list_channels(signal_file: SignalFile) -> str:
    entries = [
        f"{c.numbers[0]} ({c.name})" if c.name else f"{c.numbers[0]}" for c in signal_file.signals
    ]
    return ", ".join(entries[:MAX_LISTED_CHANNELS]) + (
        ", ..." if len(entries) > MAX_LISTED_CHANNELS else ""
    )


def _normalize_name(name: str) -> str:
    return " ".join(name.casefold().split())


def _list_aliases(channel: Channel) -> set[str]:
    """The name of `channel` with and without its unit, column index or prefix; and its unit."""
    name = _normalize_name(channel.name)
    stem = re.sub(r" [(\[].*|[(\[][^.]*$|:\d+$", "", name)
    leaf = re.sub(r".*[./](?=[^\W\d])", "", stem)
    return {name, stem, leaf, _normalize_name(channel.unit)} - {""}


def _resolve_selector(signal_file: SignalFile, selector: str, role: str) -> Channels:
    """The channels that `selector` lists, such as ``left``, ``2,4``, ``7-9`` or ``1+2j``."""
    matches = _find_matches(signal_file, selector)
    if not matches:
        matches = tuple(
            c for term in selector.split(",") for c in _resolve_term(signal_file, term, role)
        )
    if len({channel.numbers for channel in matches}) < len(matches):
        raise ParameterError(f"--{role} {selector} has the same {signal_file.channel_noun} twice")
    return _combine_iq_pairs(matches)


def _resolve_term(signal_file: SignalFile, term: str, role: str) -> Channels:
    """The channels of one selector `term`: a name, a position, a range or an I/Q pair."""
    if matches := _find_matches(signal_file, term):
        return matches
    if span := re.fullmatch(r" *(\d{1,4}) *- *(\d{1,4}) *", term):
        first, last = sorted(map(int, span.groups()))
        return tuple(
            c for n in range(first, last + 1) for c in _resolve_term(signal_file, str(n), role)
        )
    if parts := re.fullmatch(r"([^+]+)\+([^+]+)j *", term):
        components = [c for part in parts.groups() for c in _resolve_term(signal_file, part, role)]
        if len(components) == 2 and not any(component.is_complex for component in components):
            return (_make_complex_channel(*components, name=""),)
    for time_column in signal_file.time_columns:
        if _is_match(time_column, term):
            column = signal_file.describe_channels(time_column)
            raise ParameterError(
                f"{signal_file.path}: {column} is a time or an index, not a"
                f" signal; give --{role} one of {_list_channels(signal_file)}"
            )
    raise ParameterError(
        f"{signal_file.path} has no {signal_file.channel_noun} {term.strip()!r};"
        f" give --{role} one of {_list_channels(signal_file)}"
    )


def _is_match(channel: Channel, term: str) -> bool:
    key = _normalize_name(term)
    return (
        key.lstrip("0") == str(channel.numbers[0])
        if key.isdecimal()
        else key in _list_aliases(channel)
    )


def _find_matches(signal_file: SignalFile, term: str) -> Channels:
    """The channels whose position or name is `term`. An exact name beats an alias."""
    # A linear ramp is classified as a time column, but can be selected by a signal-like name.
    time_columns = () if term.strip().isdecimal() else signal_file.time_columns
    linear_columns = tuple(
        channel for channel in time_columns if not has_time_or_index_name(channel)
    )
    for channels in (signal_file.signals, _combine_iq_pairs(signal_file.signals), linear_columns):
        matches = tuple(channel for channel in channels if _is_match(channel, term))
        exact = tuple(
            channel for channel in matches if _normalize_name(channel.name) == _normalize_name(term)
        )
        if len(exact) > 1:
            raise ParameterError(
                f"{signal_file.path} has {term!r} more than once; choose by number from"
                f" {_list_channels(signal_file)}"
            )
        if matches:
            return exact or matches
    return ()


def _combine_iq_pairs(channels: Sequence[Channel]) -> Channels:
    """Combine adjacent `channels` named like ``tx_I`` and ``tx_Q`` into complex ``tx``."""
    combined: list[Channel] = []
    for channel in channels:
        pair = combined and (
            _match_iq_pair(combined[-1], channel) or _match_iq_pair(channel, combined[-1])
        )
        if pair:
            combined[-1] = pair
        else:
            combined.append(channel)
    return tuple(combined)


def _match_iq_pair(real: Channel, imaginary: Channel) -> Channel | None:
    """One complex channel if the two names differ only in an I/Q word, else None."""
    first, second = (_split_name(channel.name) for channel in (real, imaginary))
    if real.is_complex or imaginary.is_complex or len(first) != len(second):
        return None
    words = list(zip(first, second, strict=True))
    differing = [(a, b) for a, b in words if a != b]
    if len(differing) != 1 or differing[0] not in _IQ_NAME_PAIRS:
        return None
    return _make_complex_channel(real, imaginary, name="_".join(a for a, b in words if a == b))


def _split_name(name: str) -> list[str]:
    """Split `name` into lowercase words: ``txI``, ``I1`` and ``Re(x)`` have two each."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _make_complex_channel(real: Channel, imaginary: Channel, *, name: str) -> Channel:
    def fetch(start: int, stop: int) -> NDArray[Any]:
        samples = real.fetch(start, stop).astype(complex)
        samples.imag = imaginary.fetch(start, stop)
        return samples

    return replace(
        real,
        numbers=real.numbers + imaginary.numbers,
        name=name,
        length=min(real.length, imaginary.length),
        fetch=fetch,
        is_complex=True,
        error_message=real.error_message or imaginary.error_message,
        notes=real.notes + imaginary.notes,
    )
