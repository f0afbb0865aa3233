"""Tables in the layouts that oscilloscopes and data loggers export."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tapwise.dsp.source import as_source
from tapwise.errors import DataError
from tapwise.io.signals import read_signal

VALUES = np.random.default_rng(0).standard_normal((300, 2)).round(4)
LABVIEW_HEADER = "LabVIEW Measurement\t\nSeparator\tTab\nTime\t09:00:00\n***End_of_Header***\t\n"
LABVIEW_SEGMENT = (
    "\t\nChannels\t2\t\t\nSamples\t150\t150\t\nTime\t{0}\t{0}\t\nX0\t0.0E+0\t0.0E+0\t\n"
    "Delta_X\t0.004\t0.004\t\n***End_of_Header***\t\t\t\nX_Value\tCH1\tCH2\tComment\n"
)
LABVIEW = LABVIEW_HEADER + LABVIEW_SEGMENT.format("10:00:00.5")

# A header, and a template for the rows. Every table is sampled at 250 Hz.
EXPORTS = {
    "Rigol, increment": (
        "X,CH1,CH2,Start,Increment,\nSequence,Volt,Volt,-1.0e-01,4.0e-03,\n",
        "{n},{a},{b},",
    ),
    "Rigol, other units": (
        "X,CH1,CH2,Start,Increment\nSequence,WATT,UNKN,0,4.0e-03\n",
        "{n},{a},{b}",
    ),
    "Rigol, no index": ("CH1,CH2,Start,Increment,\nVolt,Volt,-1.0e-01,4.0e-03,\n", "{a},{b},"),
    "Rigol, seconds": ("X,CH1,CH2,\nSecond,Volt,Volt,\n", "{t:.5e},{a},{b},"),
    "Rigol, inline": ("CH1,CH2,t0 = -0.1s, tInc = 4e-03,\n", "{a},{b},,"),
    "Tektronix, preamble": (
        "Model,MSO54\nHorizontal Units,s,s\nSample Interval,4e-3,4e-3\nRecord Length,300,300\n"
        "Vertical Scale,1,0.5\n,,\nTIME,CH1,CH2\n",
        "{t:.6e},{a},{b}",
    ),
    "Keysight, InfiniiVision": (
        "x-axis,1,2\nsecond,Volt,Volt\n-104.0E-03,,\n",
        "{t:+.6E},{a:+},{b:+}",
    ),
    "Keysight, Infiniium": (
        "Points:,300,300\nXInc:,4.0E-3,4.0E-3\nXOrg:,-0.1,-0.1\nYRange:,8,4\nData:,CH1,CH2\n",
        ",{a},{b}",
    ),
    "LabVIEW, no X column": (LABVIEW, "\t{a}\t{b}"),
    "LabVIEW, one X column": (LABVIEW, "{t:.6f}\t{a}\t{b}"),
    "LabVIEW, X for each": (
        LABVIEW.replace("CH1\t", "CH1\tX_Value\t"),
        "{t:.6f}\t{a}\t{t:.6f}\t{b}",
    ),
    "OpenBCI": (
        "%OpenBCI Raw EXG Data\n%Sample Rate = 250 Hz\nSample Index, CH1, CH2, Timestamp\n",
        "{counter}, {a}, {b}, {arrival:.6f}",
    ),
    "LabVIEW, default Delta_X": (LABVIEW.replace("0.004", "1.0"), "{t:.6f}\t{a}\t{b}"),
    "OpenBCI, unnamed counter": ("%Sample Rate = 250 Hz\n,CH1,CH2\n", "{counter}, {a}, {b}"),
    "Campbell": (
        '"TOA5","site"\n"TIMESTAMP","RECORD","CH1","CH2"\n"TS","RN","Deg C","hPa"\n'
        '"","","Min","Avg"\n',
        '"2024-05-06 {clock}",{n},{a},{b}',
    ),
    "Yokogawa": ('"TraceName","CH1","CH2"\n"HResolution",4E-3,4E-3\n\n', ",{a},{b}"),
    "GW Instek": (
        "Source,CH1,Source,CH2,\nMode,Detail,Mode,Detail,\nWaveform Data,,Waveform Data,,\n",
        "{t:e},{a},{t:e},{b},",
    ),
    "Graphtec": (
        "Number,Date&Time,ms,CH1,CH2\nNO.,Time,ms,V,V\n",
        "{n},2024/05/06 {clock:.8},{milliseconds},{a:=+8.4f},{b:=+8.4f}",
    ),
    "BIOPAC": ("milliSec\tCH1\tCH2\t\n\t300\t300\t\n", "{elapsed_ms}\t{a}\t{b}\t"),
    "PhysioNet, index": ("'sample #','CH1','CH2'\n'0.004 sec','mV','mV'\n", "{n},{a},{b}"),
    "PhysioNet, time": ("'Time','CH1','CH2'\n'hh:mm:ss.mmm','mV','mV'\n", "'[{clock}]',{a},{b}"),
    "Arduino serial monitor": ("09:59:59.100 -> CH1,CH2\n", "{clock} -> {a},{b}"),
    "decimated by 1000": ("Sample Rate,250000\nTime (ms),CH1,CH2\n", "{elapsed_ms},{a},{b}"),
    "time in ms, not stated": ("Sample Rate,250\nTime,CH1,CH2\n", "{elapsed_ms}.5,{a},{b}"),
    "rate in kHz": ("Sampling frequency (kHz);0.25\nCH1;CH2\n", "{a};{b}"),
    "interval in ms": ("# Sample interval: 4 ms\n# CH1 CH2\n", "{a} {b}"),
    "decimated on export": ("Sample Rate,1000\nTime,CH1,CH2\n", "{t:.3f},{a},{b}"),
    "settings above the names": ("Points,Gain\n300,2\nfs,250\nCH1,CH2\n", "{a},{b}"),
}


def format_rows(template, indices=range(300)):
    jitter = np.random.default_rng(1).exponential(0.002, 300)
    fields = (
        {
            "n": n,
            "t": n / 250 - 0.1,
            "a": VALUES[n, 0],
            "b": VALUES[n, 1],
            "clock": f"10:00:{n / 250:06.3f}",
            "elapsed_ms": 4 * n,
            "milliseconds": 4 * n % 1000,
            "counter": n % 256,
            "arrival": 1.7e9 + (n // 30 + 1) * 0.12 + jitter[n // 30] + n % 30 * 1e-5,
        }
        for n in indices
    )
    return "".join(template.format(**row) + "\n" for row in fields)


@pytest.fixture
def read_text(tmp_path):
    def read(text):
        (path := tmp_path / "export.csv").write_text(text)
        return read_signal(path)

    return read


@pytest.mark.parametrize("export", EXPORTS)
def test_export_gives_names_rate_and_every_sample(read_text, export):
    header, template = EXPORTS[export]
    signal = read_text(header + format_rows(template))
    assert (signal.names, signal.rate, signal.gaps) == (("CH1", "CH2"), 250, ())
    assert_array_equal(signal, VALUES.T)


def test_rigol_start_time_counts_from_the_first_index(read_text):
    header, template = EXPORTS["Rigol, increment"]
    assert read_text(header + format_rows(template, range(50, 300))).start_time == pytest.approx(
        0.1
    )


def test_settings_beside_the_samples_give_the_rate(read_text):
    rows = format_rows(",,,{a},{b},").splitlines()
    rows[:2] = "Record Length,300,Points" + rows[0][2:], "Sample Interval,4e-3,s" + rows[1][2:]
    signal = read_text("\n".join(rows))
    assert signal.rate == 250
    assert_array_equal(signal, VALUES.T)


@pytest.mark.parametrize(
    ("header", "sample_count"),
    [("Points:,300,300\nYRange:,8,4\n", 300), ("event,a,b\nstart,8,4\n", 301)],
)
def test_labelled_row_is_a_sample_only_under_a_header(read_text, header, sample_count):
    assert read_text(header + format_rows(",{a},{b}")).length == sample_count


def test_column_named_like_a_rate_gives_no_rate(read_text):
    assert read_text("fs,dt\n" + format_rows("{b},{a}", range(1, 300))).rate is None


@pytest.mark.parametrize(("second_time", "gaps"), [("10:00:01.1", ()), ("10:00:07.0", (150,))])
def test_labview_segments_are_joined_with_a_gap_if_time_passed(read_text, second_time, gaps):
    first, second = (format_rows("\t{a}\t{b}", range(n, n + 150)) for n in (0, 150))
    text = LABVIEW + first + LABVIEW_SEGMENT.format(second_time) + second
    signal = read_text(text.replace(".", ","))
    assert (signal.rate, signal.gaps) == (250, gaps)
    assert_array_equal(signal, VALUES.T)


def test_wrapping_counter_shows_a_lost_packet(read_text):
    header, template = EXPORTS["OpenBCI"]
    signal = read_text(header + format_rows(template, [*range(100), *range(101, 300)]))
    assert (signal.rate, signal.gaps) == (250, (100,))


def test_single_column_takes_its_rate_from_a_comma_separated_preamble(read_text):
    signal = read_text("Points:,300\nXInc:,4.0E-3\nData:,\n" + format_rows("{a}"))
    assert (list(signal), signal.rate) == (list(VALUES[:, 0]), 250)


def test_timestamps_alone_are_not_a_signal(read_text):
    with pytest.raises(DataError, match="holds no samples of a signal"):
        read_text(format_rows("{clock},on"))


def test_signal_converts_to_an_array_in_one_read(read_text):
    signal = read_text(format_rows("{a},{b}"))
    assert_array_equal(signal.__array__(np.float32), VALUES.T.astype(np.float32), strict=True)
    assert as_source("x", signal) is signal
