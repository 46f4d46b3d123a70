import sys
from pathlib import Path

# The tools are scripts, not a package.
sys.path.append(str(Path(__file__).parents[2] / "tools"))
