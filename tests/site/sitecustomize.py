"""For the Python processes that tests start: a quarter of the time to import torch goes to collecting no garbage."""

import gc

gc.set_threshold(100_000, 50, 100)
