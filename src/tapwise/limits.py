"""Sizes past which tapwise refuses before it allocates. Each is far above real use."""

TAPS = 1 << 22  # weights in one filter, over all channels
MATRIX_TAPS = 8192  # weights in an engine that keeps a square matrix of them
PROJECTION_ORDER = 256
CHANNELS = 1024
POLYNOMIAL_ORDER = 31
NESTING = 16  # algorithms wrapped in one another
HISTORY_BYTES = 1 << 32
STUDY_SAMPLES = 1 << 24  # in one trial, or in a recording that trials read
STUDY_TRIALS = 1 << 24
STUDY_ALGORITHMS = 1 << 14  # compared at once, or points of one sweep
STUDY_POINTS = 1 << 26  # algorithms times samples, whose curves are held at once
SIGNAL_ORDER = 256  # of an autoregressive signal
LOADED_BYTES = 1 << 31  # a file that is read whole (text, NPZ, MAT, a workbook), once unpacked
SHEET_CELLS = 20_000_000
RESAMPLING_RATIO = 1000
CANCELLED_REFERENCES = 64  # in `cancel` with no algorithm, as is the next
CANCELLED_TAPS = 1 << 16  # over all references
HUM_PERIOD = 20_000  # samples in one cycle of the mains
STUDY_FILE_BYTES = 1 << 22
ECHO_SAMPLE_RATES = (4000, 384_000)  # hertz, lowest and highest
ECHO_CHANNELS = 16  # of the far end
ECHO_AMPLITUDE = 1e10  # the canceller squares samples in single precision
FREQUENCY_BLOCK = 1 << 20
FREQUENCY_BINS = 1 << 24  # in the spectra of all partitions and channels
FIT_TAPS = 1 << 18  # taps that identify fits, over all inputs
FIT_INPUTS = 64
