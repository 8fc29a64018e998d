"""Where things are in the checkout."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
RELEASES = ROOT / "tests" / "releases"  # A folder for each released commit, with data that it made.
