"""A compiled parser for the regular lines of a text table.

Each number is accumulated as an integer and scaled by a power of ten in 90-bit fixed point, so
it equals Python's correctly rounded `float`. Any line that is not plainly regular is left to
the general parser.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise.io.readers.table_layout import CellType
from tapwise.jit import Kernel

MAX_EXPONENT = 250  # of ten; keeps all products normal and finite
MAX_EXACT_EXPONENT = 22  # 10**22 is the largest power of ten that float64 holds exactly
MAX_EXACT_INTEGER = 2**53
MANTISSA_LIMIT = 10**17  # one more digit still fits in 60 bits
LIMB_BITS = 30  # sums of products of limbs fit in int64
LIMB_MASK = (1 << LIMB_BITS) - 1

TEXT, NUMBER, TIMESTAMP = range(3)
NEWLINE, TAB, SPACE, QUOTE, PLUS, MINUS, ZERO, NINE, LOWER_E = b'\n\t "+-09e'
LOWER_K, LOWER_Z, LOWERCASE_BIT = *b"kz", 0x20


def parse_regular_lines(
    text: str, separator: str, mark: str | None, cell_types: Sequence[CellType]
) -> list[Any] | None:
    """Parse `text` into its value columns, or return None unless every line is regular.

    A regular line has a plain real number, with the decimal `mark`, in each NUMBER column of
    `cell_types`, and only words or nothing in the columns that hold no value. The result has an
    array for each NUMBER column and a list of strings for each TIMESTAMP column.
    """
    codes = {CellType.NUMBER: NUMBER, CellType.TIMESTAMP: TIMESTAMP}
    column_types = np.array([codes.get(cell_type, TEXT) for cell_type in cell_types])
    content = np.frombuffer(f"{text}\n".encode(), np.uint8)
    row_count = np.count_nonzero(content == NEWLINE)
    if row_count * len(cell_types) > len(content):
        return None
    numbers = np.empty((cell_types.count(CellType.NUMBER), row_count))
    timestamp_count = cell_types.count(CellType.TIMESTAMP)
    timestamps = np.empty(len(content) if timestamp_count else 0, np.uint8)
    mark_code = {"point": ord("."), "comma": ord(","), None: -1}[mark]
    powers = _tabulate_powers()
    size = _parse_lines(
        content, ord(separator), mark_code, column_types, powers, numbers, timestamps
    )
    if size < 0:
        return None
    cells = timestamps[:size].tobytes().decode().split("\n")[:-1]
    columns = {
        NUMBER: iter(numbers),
        TIMESTAMP: (cells[index::timestamp_count] for index in range(timestamp_count)),
    }
    return [next(columns[code]) for code in column_types if code != TEXT]


@cache
def _tabulate_powers() -> NDArray[np.float64]:
    """Row ``MAX_EXPONENT + n`` has ``10**n``, its leading 90 bits in three limbs, and a scale.

    The scale is the power of two that converts the top 60 bits of a product with a mantissa.
    """
    rows = []
    for exponent in range(-MAX_EXPONENT, MAX_EXPONENT + 1):
        power = Fraction(10) ** exponent
        binary_exponent = math.frexp(power)[1]
        bits = int(power * Fraction(2) ** (3 * LIMB_BITS - binary_exponent))
        limbs = (bits >> (index * LIMB_BITS) & LIMB_MASK for index in (2, 1, 0))
        rows.append((float(power), *limbs, 2.0**binary_exponent))
    return np.array(rows)


@partial(Kernel, allocates=False)
def _parse_lines(
    content: NDArray[np.uint8],
    separator: int,
    mark: int,
    column_types: NDArray[np.int64],
    powers: NDArray[np.float64],
    numbers: NDArray[np.float64],
    timestamps: NDArray[np.uint8],
) -> int:
    """Fill `numbers`, and copy timestamp cells to `timestamps`, each ending in a newline.

    Returns the number of bytes copied, or -1 at the first irregular line. `content` ends in a
    newline, which stops every scan.
    """
    position = size = 0
    tab = TAB if separator == SPACE else SPACE  # tabs are padding only between aligned columns
    for row in range(numbers.shape[1]):
        column = number_index = 0
        while True:
            while _get_byte(content, position) == SPACE or _get_byte(content, position) == tab:
                position += 1
            is_quoted = _get_byte(content, position) == QUOTE
            position += is_quoted
            terminator = QUOTE if is_quoted else separator
            column_type = column_types[column] if column < len(column_types) else TEXT
            if column_type == NUMBER:
                cell_mark = -1 if mark == terminator else mark
                value, position = _parse_number(content, position, cell_mark, powers)
                if position < 0:
                    return -1
                numbers[number_index, row] = value
                number_index += 1
            else:
                start, is_word = position, False
                while (
                    _get_byte(content, position) != terminator
                    and _get_byte(content, position) != NEWLINE
                ):
                    if _get_byte(content, position) == TAB and separator == SPACE:
                        break
                    # Numbers and comment markers have no letter after j.
                    is_word |= LOWER_K <= _get_byte(content, position) | LOWERCASE_BIT <= LOWER_Z
                    position += 1
                if column_type == TIMESTAMP:
                    for index in range(start, position):
                        timestamps[size + index - start] = _get_byte(content, index)
                    size += position - start + 1
                    timestamps[size - 1] = NEWLINE
                elif (
                    position > start
                    and _get_byte(content, start) <= NINE
                    and (column == 0 or not is_word)
                ):
                    return -1
            if is_quoted and _get_byte(content, position) != QUOTE:
                return -1
            position += is_quoted
            cell_end = position
            while _get_byte(content, position) == SPACE or _get_byte(content, position) == tab:
                position += 1
            column += 1
            if _get_byte(content, position) == NEWLINE:
                break
            if _get_byte(content, position) == separator:
                position += 1
            elif separator != SPACE or position == cell_end:
                return -1
        if column < len(column_types):
            return -1
        position += 1
    return size


def _get_byte(content: NDArray[np.uint8], position: int) -> int:
    # An unsigned index omits the test for a negative one.
    return np.int64(content[np.uint64(position)])  # type: ignore[return-value]


def _parse_number(
    content: NDArray[np.uint8], position: int, mark: int, powers: NDArray[np.float64]
) -> tuple[float, int]:
    """The decimal number at `position`, and the position after it, or -1 if there is none."""
    is_negative = _get_byte(content, position) == MINUS
    position += is_negative or _get_byte(content, position) == PLUS
    mantissa = exponent = digit_count = is_fraction = 0
    is_truncated = False
    while True:
        digit = _get_byte(content, position) - ZERO
        if 0 <= digit <= 9:
            digit_count += 1
            if mantissa < MANTISSA_LIMIT:
                mantissa = 10 * mantissa + digit
                exponent -= is_fraction
            else:
                is_truncated |= digit > 0
                exponent += 1 - is_fraction
        elif _get_byte(content, position) == mark and not is_fraction:
            is_fraction = 1
        else:
            break
        position += 1
    if digit_count and _get_byte(content, position) | LOWERCASE_BIT == LOWER_E:
        position += 1
        sign = -1 if _get_byte(content, position) == MINUS else 1
        position += sign < 0 or _get_byte(content, position) == PLUS
        start, magnitude = position, 0
        while ZERO <= _get_byte(content, position) <= NINE and magnitude < 1000:
            magnitude = 10 * magnitude + _get_byte(content, position) - ZERO
            position += 1
        exponent += sign * magnitude
        digit_count = position - start
    if not digit_count or abs(exponent) > MAX_EXPONENT:
        return 0.0, -1
    if mantissa == 0:
        value = 0.0
    elif mantissa <= MAX_EXACT_INTEGER and abs(exponent) <= MAX_EXACT_EXPONENT:
        power = powers[MAX_EXPONENT + abs(exponent), 0]  # both operands are exact (Clinger)
        value = mantissa / power if exponent < 0 else mantissa * power
    else:
        value = _scale_mantissa(mantissa, is_truncated, powers, MAX_EXPONENT + exponent)
        if value < 0:
            return 0.0, -1
    return -value if is_negative else value, position


def _scale_mantissa(
    mantissa: int, is_truncated: bool, powers: NDArray[np.float64], row: int
) -> float:
    """Round ``mantissa * powers[row, 0]`` correctly, or return -1 if it is too near a tie.

    `is_truncated` means that the true mantissa is between `mantissa` and ``mantissa + 1``.
    """
    shift = 0
    for step in (32, 16, 8, 4, 2, 1):  # normalise to 60 bits
        if mantissa >> (60 - step) == 0:
            mantissa <<= step
            shift += step
    high, low = mantissa >> LIMB_BITS, mantissa & LIMB_MASK
    first, second, third = int(powers[row, 1]), int(powers[row, 2]), int(powers[row, 3])
    fraction = high * second + low * first + ((high * third + low * second) >> LIMB_BITS)
    product = high * first + (fraction >> LIMB_BITS)
    fraction &= LIMB_MASK  # too small by less than 3, for the three truncations
    lower = product - int(fraction == 0)
    upper = product + int(fraction + 3 > LIMB_MASK) + int(is_truncated) * ((1 << shift) + 1)
    # An odd bound is never a tie, as it has at least six bits more than a float64.
    if float(lower | 1) != float(upper | 1):
        return -1.0
    return float(lower | 1) * powers[row, 4] / (1 << shift)
