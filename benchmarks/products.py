"""Times the demo with the matrix products that `models/products.py` chooses for this processor, and with torch's own.

python -m benchmarks.products
"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import measure, report, spread, tunelathe
from tunelathe.hardware import cpu

ROUNDS = 3
_RUN = """
import sys, tunelathe
from tunelathe.models import products
if sys.argv[2] == "torch":
    products._mkl_is_slow = lambda: False
tunelathe.run(sys.argv[1])
"""


def seconds(demo, side):
    with tempfile.TemporaryDirectory() as home:
        return measure("-c", _RUN, demo, side, TUNELATHE_HOME=home).seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tunelathe("init", demo := Path(folder, "demo"))
        rounds = [(seconds(demo, "ours"), seconds(demo, "torch")) for _ in range(ROUNDS)]
    shares = [ours / theirs for ours, theirs in rounds]
    text = f"{cpu()}: the demo takes {spread(shares)} of its time with torch's own products"
    sys.exit(0 if report(text, statistics.median(shares) <= 0.9) else "They save less than a tenth of a run.")
