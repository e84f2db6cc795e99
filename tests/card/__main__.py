"""Python beside a STAND-IN for an NVIDIA card, as docs/stand-in.md describes: `python -m tests.card -m pytest …`."""

import os
import sys

from tests.card.environment import with_stand_in

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | with_stand_in())
