"""The `carlos` command: a client of the API, with a module per verb."""

import atexit
import gc

# A command is mostly imports, which make no garbage. Looking for some took a third of its time.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
