"""The `tutti` on the PATH. The real command stays in the package, where it finds the plugins as in an installation."""

import os
import signal
import sys

from tutti._library import PACKAGE


def main() -> None:
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these, and a job's ranks would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execv(PACKAGE / "bin/tutti", sys.argv)
