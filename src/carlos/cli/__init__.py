"""The `carlos` command, which is a client of the API."""

import atexit
import gc

# A command is mostly imports, which make no garbage. Collecting would take a third of its time.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
