"""Runs in every Python program that a test starts. At the usual pace, garbage collection slows their large imports."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
