"""Text tables and workbooks, as instruments, spreadsheets and people write them."""

from contextlib import suppress
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tapwise.errors import DataError, TapwiseError
from tapwise.io.options import ReadOptions
from tapwise.io.readers.csv_kernel import parse_regular_lines
from tapwise.io.readers.table_layout import CellType
from tapwise.io.signals import read_pair, read_signal

X = [0.5, -1.25, 0.125, 2.0, -0.75, 0.05]
D = [1.5, 1234.5, -0.5, 0.25, 3.0, -2.125]
BODY = "".join(f"{n / 1000},{x},{d}\n" for n, (x, d) in enumerate(zip(X, D, strict=True)))
CLEAN = "time,input,output\n" + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def format_lines(template, text=CLEAN):
    return "".join(template.format(*line.split(",")) + "\n" for line in text.splitlines())


@pytest.fixture(scope="module")
def write_table(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def write(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


EQUIVALENT_TABLES = {
    "clean": CLEAN,
    "no header": BODY,
    "tabs and bare returns": CLEAN.replace(",", "\t").replace("\n", "\t\r"),
    "aligned with spaces": format_lines("{:>9} {:>9}\t{:>9}"),
    "decimal commas": GERMAN,
    "decimal commas and spaces": GERMAN.replace(";", " "),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands": GERMAN.replace("1234,5", "1.234,5"),
    "thousands in quotes": CLEAN.replace("1234.5", '"1,234.5"'),
    "byte order mark": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows Western": ("Zeit;Höhe;Temp °C\n" + GERMAN.split("\n", 1)[1]).encode("cp1252"),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "title": "Run 3, at 2.5 V\n,,\n" + CLEAN,
    "preamble": "Model,DSO 1000\nPoints,6\nInterval,1e-3\n" + CLEAN,
    "preamble and no header": "Points,6\nInterval,1e-3\n" + BODY,
    "preamble beside the numbers": format_lines(",,,{},{},{},", BODY).replace(",,", "Points,6,", 1),
    "date above no header": "Model,DSO\nPoints,6\nDate,2024-03-01\n" + BODY,
    "unfamiliar units": "t,input,output\ns,bar,bar\n" + BODY,
    "numbered channels": "x-axis,1,2\nsecond,Volt,Volt\n" + BODY,
    "units": "time,input,output\n[s],[V],-\n" + BODY,
    "wrapped names": '"time\n(s)","input\n(V)","output\n(V)"\n' + BODY,
    "NumPy's header": "# t x d\n" + BODY.replace(",", " "),
    "pandas' header": ",0,1,2\n" + "".join(f"{n},{r}\n" for n, r in enumerate(BODY.split())),
    "gaps between rows": CLEAN.replace("\n0.002", "\n\n,,\n# second part\n0.002"),
    "footer": CLEAN + "Total,0.675,1236.625\nEnd of data\n",
    "remarks": format_lines('{},"fine, so\nfar",{},{}'),
    "named the other way round": format_lines("{2},{1},{0}"),
}


@pytest.mark.parametrize("style", EQUIVALENT_TABLES)
def test_table_dialects_give_equal_signals(write_table, style):
    x, d = read_pair(write_table(EQUIVALENT_TABLES[style]))
    assert (x[..., :].tolist(), d[..., :].tolist(), d.rate) == (X, D, 1000)


@given(
    rows=st.lists(st.tuples(*[st.floats(-1e300, 1e300)] * 2), min_size=1, max_size=30),
    separator=st.sampled_from([",", ";", "\t", " ", ", ", "|"]),
    cell=st.sampled_from(["{:.17e}", '"{:.17e}"', "{:+.17E}"]),
    has_commas=st.booleans(),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_floats_round_trip_in_any_dialect(
    write_table, rows, separator, cell, has_commas, ending, encoding
):
    mark = "," if has_commas and ("," not in separator or '"' in cell) else "."
    lines = [["a", "b"]] + [[cell.format(v).replace(".", mark) for v in row] for row in rows]
    path = write_table(ending.join(separator.join(line) for line in lines).encode(encoding))
    x, d = read_pair(path, x="a", d="b")
    assert list(zip(x[..., :], d[..., :], strict=True)) == rows


@given(st.text('0123456789,;.\t \n"-+eij#x:', max_size=80))
def test_arbitrary_text_is_parsed_or_refused(write_table, text):
    with suppress(TapwiseError):
        x, d = read_pair(write_table(text))
        assert np.isfinite([x[..., :], d[..., :]]).all()


def test_long_table_is_complete_across_regular_and_irregular_batches(write_table):
    values = np.random.default_rng(0).standard_normal((30_000, 2))
    values[:5000] = 0  # no decimal mark to be seen at the top
    lines = [f"{a:.17g};{b:.17g}".replace(".", ",") for a, b in values]
    lines[15_000] += "\n"
    x, d = read_pair(write_table("\n".join(lines)))
    assert_array_equal(np.c_[x[..., :], d[..., :]], values)
    lines[29_000] = "1;oops"
    with pytest.raises(DataError, match="line 29002, column 2: 'oops'"):
        read_pair(write_table("\n".join(lines)))


@pytest.mark.parametrize(
    "text",
    [
        "1+2i\n-0.5-1e-3i\n3\n",
        "(1+2j)\n(-0.5-0.001j)\n(3+0j)\n",
        "1.0 + 2.0i\n-0.5 - 0.001i\n3.0 + 0.0i\n",
        "I,Q\n1,2\n-0.5,-0.001\n3,0\n",
        "Im(z);Re(z)\n2;1\n-0,001;-0,5\n0;3\n",
    ],
)
def test_complex_literals_and_iq_pairs_give_one_signal(write_table, text):
    assert read_signal(write_table(text))[..., :].tolist() == [1 + 2j, -0.5 - 0.001j, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,d\n1,2\n,3\n0,5\n", r"table.csv, line 3, column 1 \(x\): the cell is empty.*--fill"),
        ("x,d\nn/a,2\n1,3\n0,5\n", "line 2, column 1.*'n/a'"),
        ("x,d\nlost,2\n1,3\n0,5\n", "line 2, column 1.*'lost'"),
        ("0.5,\n1.5,3\n0.5,5\n", "line 1, column 2"),
        ("x,d\n1,2\n4,1\nrestart\n0,5\n", "line 4"),
        ("x,d\n1.5,2\n3.5,1,234.5\n0.5,5\n", "line 3 has more numbers"),
        ('x,d,note\n1,2,a\n4,1,"b\n0,5,c\n3,3,d\n', "line 3 .*quotes"),
        ("x;d\n1,234;2\n7;3\n0;5\n", "line 2, column 1.*'1,234'.*--decimal"),
        ("x;d\n1.234;2\n7;3\n0;5\n", "'1.234'.*--decimal"),
        ("12,34\n56,78\n9,11\n", "one number or two.*--decimal"),
        ("a,b,c\n1,2,3\n0,1,9\n5,5,5\n", r"--x and --d from 1 \(a\), 2 \(b\), 3 \(c\)"),
        ("x,d\n", "no rows of numbers"),
        ("", "no rows of numbers"),
        (bytes(range(256)), "not text.*--raw"),
    ],
)
def test_ambiguous_table_error_names_location_and_remedy(write_table, text, message):
    with pytest.raises(DataError, match=message):
        read_pair(write_table(text))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("v\n1,234\n7\n", {"decimal": "comma"}, [1.234, 7]),
        ('v\n"1,234"\n7\n', {"decimal": "point"}, [1234, 7]),
        ("v\n1\nn/a\n2\n", {"fill": "linear"}, [1, 1.5, 2]),
        ('v\n1\n""\n2\n', {"fill": "zero"}, [1, 0, 2]),
        ("2\n0.5\n0.25\n", {"skip": 1}, [0.5, 0.25]),
        ("Run 12\nn,v\n1,376.5\n2,366.5\n", {}, [376.5, 366.5]),
        ("v\n1,5\n2,05\n", {}, [1.5, 2.05]),
    ],
)
def test_read_option_resolves_ambiguity(write_table, text, options, expected):
    assert (
        read_signal(write_table(text), options=ReadOptions(**options))[..., :].tolist() == expected
    )


def test_skipped_lines_are_counted(write_table):
    _, d = read_pair(
        write_table("Title\nBy me\n" + CLEAN.replace("\n0.002", "\n\n0.002") + "End\n")
    )
    assert [note.split("skipped ")[1] for note in d.notes] == [
        "2 line(s) above the numbers",
        "1 line(s) without a sample among the numbers",
        "1 line(s) below the numbers",
    ]


@pytest.mark.parametrize(
    ("name", "format_time", "rate"),
    [
        ("Time (ms)", lambda n: f"{n * 2}", 500),
        ("t_us", lambda n: f"{n * 125}", 8000),
        ("t", lambda n: f"{n / 44100:.6f}", 44100),
        ("time", lambda n: f"{n / 48000:.4f}", 48000),
        ("", lambda n: f"{n / 11025 - 0.1:g}", 11025),
        ("when", lambda n: f"{datetime(2024, 1, 1) + timedelta(milliseconds=4 * n)}", 250),
        ("Date", lambda n: f"{45000 + n / 86400 / 2:.11f}", 2),
        ("index", str, None),
        ("", str, None),
    ],
)
def test_time_column_gives_exact_rate_and_is_not_a_signal(write_table, name, format_time, rate):
    values = np.random.default_rng(1).standard_normal(2000)
    text = f"{name},v\n" + "".join(f"{format_time(n)},{v}\n" for n, v in enumerate(values))
    signal = read_signal(write_table(text))
    assert (signal.rate, signal.notes) == (rate, ())
    assert_array_equal(signal[..., :], values)


@pytest.mark.parametrize("separator", [" ", ","])
def test_row_vectors_are_transposed(write_table, separator):
    rows = np.random.default_rng(2).standard_normal((2, 2000))
    np.savetxt(path := write_table(""), rows, delimiter=separator)
    assert_array_equal([signal[..., :] for signal in read_pair(path)], rows)


def test_missing_rows_are_detected_from_time_column(write_table):
    _, d = read_pair(write_table(CLEAN.replace("0.005,", "0.009,")))
    assert (d.rate, d.gaps) == (1000, (5,))


@pytest.mark.parametrize(
    ("x", "d", "expected"),
    [
        (" FLOW ", "t", ([1, 0, 4], [9, 7, 8])),
        ("2", "3", ([1, 0, 4], [9, 7, 8])),
        ("2-3", "tx", ([[1, 0, 4], [9, 7, 8]], [1 + 2j, 5j, 3])),
        ("2+3j", "tx_i,tx_q", ([1 + 9j, 7j, 4 + 8j], [1 + 2j, 5j, 3])),
    ],
)
def test_columns_are_selected_by_name_or_position(write_table, x, d, expected):
    path = write_table("time,Flow (l/s),T,tx_I,tx_Q\n0,1,9,1,2\n1,0,7,0,5\n2,4,8,3,0\n")
    assert tuple(s[..., :].tolist() for s in read_pair(path, x=x, d=d)) == expected


@pytest.mark.parametrize(
    ("x", "message"),
    [("1", "is a time or an index"), ("nope", r"no column 'nope'.*2 \(input\)"), ("3", "the same")],
)
def test_invalid_column_selector_is_refused(write_table, x, message):
    with pytest.raises(TapwiseError, match=message):
        read_pair(write_table(CLEAN), x=x, d="output")


def test_workbook_matches_text_at_any_cell_offset(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the run"])
    sheet = book.create_sheet("Data")
    for row, line in enumerate(CLEAN.splitlines(), 3):
        for column, text in enumerate(line.split(","), 2):
            sheet.cell(row, column, text if row <= 4 else float(text))
    book.save(path := tmp_path / "run.xlsx")
    x, d = read_pair(path, x="3")
    assert_allclose([x[..., :], d[..., :]], [X, D])
    assert d.rate == 1000

    book.copy_worksheet(sheet)["D6"] = "#DIV/0!"
    book.save(path)
    with pytest.raises(DataError, match=r"'Data', 'Data Copy'.*--sheet"):
        read_pair(path)
    with pytest.raises(DataError, match=r"line 6, column 4 \(output\): '#DIV/0!'"):
        read_pair(path, options=ReadOptions(sheet="data copy"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16-le"])
@pytest.mark.parametrize("name", ["in (µV)", "°C", "m/s²", "Höhe"])
def test_western_header_is_decoded_exactly(write_table, name, encoding):
    signal = read_signal(write_table(f"Time (µs);{name}\n0;1\n10;7\n20;3\n".encode(encoding)))
    assert (signal.names, signal.rate) == ((name,), 1e5)


def test_encoding_option_decodes_shift_jis(write_table):
    path = write_table("入力,出力\n1.5,2\n0,7\n".encode("shift_jis"))
    assert list(read_signal(path, "出力", encoding="shift_jis")) == [2, 7]
    with pytest.raises(TapwiseError, match="--encoding"):
        read_signal(path, encoding="utf-8")


@pytest.mark.parametrize("spec", ["", ".18e", ".6f", ".16g", ".25E", "+.3e"])
def test_compiled_parser_equals_python_float(spec):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(20_000) * 10.0 ** rng.integers(
        -200, 9 if "f" in spec else 200, 20_000
    )
    # Integers just above 2**53 can be exact ties, which are left to the general parser.
    texts = [format(value, spec) for value in values.tolist() if not 1e15 < abs(value) < 1e23]
    (parsed,) = parse_regular_lines("\n".join(texts), ",", "point", [CellType.NUMBER])
    assert parsed.tobytes() == np.array(list(map(float, texts))).tobytes()


@given(st.from_regex(r"[-+]?[0-9]{0,22}\.?[0-9]{0,22}([eE][-+]?[0-9]{0,3})?", fullmatch=True))
@example("9007199254740993")
@example("9007199254740993.00000000000001")
@example("9007199254740992.99999999999999")
def test_compiled_parser_is_exact_or_declines(text):
    if parsed := parse_regular_lines(text, ",", "point", [CellType.NUMBER]):
        assert parsed[0][0] == float(text)


@pytest.mark.parametrize(
    "template",
    ["{t},{a},{b},", ' "{t}","{a}", {b},fine', "{t}\t{a}\t{b}", "{t}   {a}\t {b} ", "{t};{a};{b}"],
)
def test_compiled_and_general_parsers_read_equal_tables(write_table, monkeypatch, template):
    values = np.random.default_rng(0).standard_normal((200, 2))
    lines = [
        template.format(t=f"1:{n // 60:02}:{n % 60:02}", a=a, b=b)
        for n, (a, b) in enumerate(values)
    ]
    lines.insert(150, "# comment")
    text = "\n".join(lines).replace(".", "," if ";" in template else ".")
    monkeypatch.setattr("tapwise.io.readers.text.BATCH_CHARACTERS", 2000)
    signal = read_signal(write_table(text))
    assert_array_equal(signal, values.T)
    assert (signal.rate, signal.gaps) == (1, ())
