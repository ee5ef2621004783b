"""Speed and accuracy measurements. Run `python -m bench --help`."""

import sys
from pathlib import Path

# The models come from there, and its scripts import each other by bare names.
sys.path.append(str(Path(__file__).parents[1] / "examples"))
