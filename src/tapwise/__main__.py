"""``python -m tapwise`` is the ``tapwise`` command."""

import sys

from tapwise.cli import main

sys.exit(main())
