"""Sweep PPO on Taxi with its masks on and off, over three seeds. Needs the `sweep` extra.

This is `rlkit sweep examples/ablate_masks.toml`. Stopped and run again, it goes on where it was.
"""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.exit(subprocess.call([sys.executable, "-m", "rlkit", "sweep", Path(__file__).with_suffix(".toml")]))
