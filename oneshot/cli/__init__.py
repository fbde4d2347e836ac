"""The command-line interface: it parses arguments, calls the Python API and prints the results."""

import atexit
import gc
import io
import sys
from contextlib import redirect_stderr

from oneshot.cli.app import build_app
from oneshot.cli.diagnostics import exit_on_error, print_warnings
from oneshot.cli.streams import BestEffortStream
from oneshot.runtime.memory import configure_arrow_allocator
from oneshot.runtime.signals import raise_on_termination

# A full garbage collection traverses the million objects of the imported libraries, which costs half a
# second during import and again at exit. These thresholds make full collections rare.
GC_THRESHOLDS = (10_000, 10, 1000)


def main() -> None:
    """Runs the command in `sys.argv`. `exit_on_error` lists the exit statuses of a failure."""
    configure_arrow_allocator()
    gc.set_threshold(*GC_THRESHOLDS)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Standard output has the encoding of the result files, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    app = build_app()
    stderr = sys.stderr and BestEffortStream(sys.stderr)  # It is None if the caller has closed it.
    with redirect_stderr(stderr), print_warnings(), exit_on_error(), raise_on_termination():
        app(prog_name="oneshot")
