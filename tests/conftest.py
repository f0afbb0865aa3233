from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

RECORDINGS = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def recordings():
    """The directory of real recordings, which the project may not redistribute."""
    if not RECORDINGS.is_dir():
        pytest.skip("the real recordings are not on this machine")
    return RECORDINGS
