"""Run mutmut on the core, and fail if fewer than 90% of the mutants are killed."""

import argparse
import random
import re
import shutil
import subprocess
import sys
from collections import Counter

from ..support.processes import ROOT

MIN_KILLED_FRACTION = 0.9
KILLED_STATUSES = ("killed", "timeout", "segfault")


def run_mutmut(*arguments, **options):
    command = [sys.executable, "-m", "mutmut", *arguments]
    return subprocess.run(command, cwd=ROOT, text=True, **options)


def read_statuses():
    """Return the status of each mutant, by name."""
    result = run_mutmut("results", "--all", "true", check=True, capture_output=True)
    return dict(re.findall(r"^ +(\S+): (.*)$", result.stdout, re.MULTILINE))


def generate_mutants():
    """Generate the mutants without testing any, and return their names."""
    shutil.rmtree(ROOT / "mutants", ignore_errors=True)
    # mutmut has no command for this. A run stops here if its filter matches nothing.
    result = run_mutmut("run", "no-such-mutant", capture_output=True)
    if "nothing matches" not in result.stderr:
        sys.exit(result.stdout[-5000:] + result.stderr)
    return sorted(read_statuses())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=0, help="sample size; 0 for all")
    parser.add_argument("--seed", type=int, default=1, help="selects the sample")
    arguments = parser.parse_args()

    all_names = generate_mutants()
    sample = random.Random(arguments.seed).sample(all_names, arguments.count)
    run_mutmut("run", *sample, check=True, stdout=subprocess.DEVNULL)

    all_statuses = read_statuses()
    statuses = {name: all_statuses[name] for name in sorted(sample or all_names)}
    for name, status in statuses.items():
        if status not in KILLED_STATUSES:
            print(f"{status}: mutmut show {name}")
    counts = Counter(statuses.values())
    killed_fraction = sum(counts[status] for status in KILLED_STATUSES) / len(statuses)
    print(f"Tested {len(statuses):,} of {len(all_names):,} mutants: {dict(counts)}")
    print(f"Killed {killed_fraction:.1%}")
    sys.exit(killed_fraction < MIN_KILLED_FRACTION)


if __name__ == "__main__":
    main()
