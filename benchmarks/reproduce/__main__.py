"""`make reproduce`: every script here, and every experiment file with a [reproduce] table."""

import argparse
import subprocess
import sys
from pathlib import Path

from _variants import listed_experiments, print_variants

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", help="the name of one script or experiment")
parser.add_argument("--data", default="data", help="the folder with the public data sets")
options = parser.parse_args()

scripts = {path.stem.replace("_", "-"): path for path in Path(__file__).parent.glob("[a-z]*.py")}
experiments = listed_experiments()
known = sorted({*scripts, *experiments})
if options.only and (options.only.replace("_", "-") not in known):
    parser.error(f"there is no reproduction '{options.only}', only {', '.join(known)}")
for name in [options.only.replace("_", "-")] if options.only else known:
    if name in experiments:
        print_variants(experiments[name])
    if name in scripts:
        subprocess.run([sys.executable, scripts[name], options.data], check=True)
