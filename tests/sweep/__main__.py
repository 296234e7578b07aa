"""Run the sweep, and print for each road how often it was wrong with a flag and without one."""

import argparse
import collections
import sys
import warnings

import jax

import jaxsplines as js
from tests.sweep.roads import ROADS, verdicts

BATCH = 500

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("roads", nargs="*", default=list(ROADS))
parser.add_argument("--batches", type=int, default=13, help=f"of {BATCH} series")
parser.add_argument("--first", type=int, default=0, help="the first seed")
options = parser.parse_args()
warnings.simplefilter("ignore", js.FitWarning)

fits = unflagged = 0
for name in options.roads:
    for x64 in True, False:
        jax.config.update("jax_enable_x64", x64)
        starts = range(options.first, options.first + BATCH * options.batches, BATCH)
        found = [v for start in starts for v in verdicts(ROADS[name], range(start, start + BATCH))]
        counts = collections.Counter(v.status for v in found)
        wrong = collections.Counter(v.status for v in found if v.wrong)
        print(f"{name}, float{64 if x64 else 32}. Wrong, by status:")
        print(
            *(f"{js.Status(int(s)).name} {wrong[s]}/{n}" for s, n in counts.most_common()), sep="; "
        )
        for verdict in [v for v in found if v.wrong and not v.status][:12]:
            print("  seed {0}: off by {2:.1g}, its statistics by {3:.1g}".format(*verdict))
        sys.stdout.flush()
        fits, unflagged = fits + len(found), unflagged + wrong[0]
    jax.clear_caches()
print(f"{unflagged} of {fits} fits are wrong and have no flag.")
sys.exit(unflagged > 0)
