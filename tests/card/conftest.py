import sys

import torch  # noqa: F401  the stand-in comes with it, in a process that has one

collect_ignore = [] if "tests.card.install" in sys.modules else ["inside"]
