"""Learn CarRacing from pixels, and record a lap. Needs the `pixels` and `play` extras.

It trains for up to 45 minutes on 2 cores. Give a number of steps for a shorter try.
"""

import subprocess
import sys

import rlkit


def main() -> None:
    shorter = {"steps": float(sys.argv[1])} if sys.argv[1:] else {}
    run = rlkit.train("ppo", preset="car-racing", seed=0, **shorter)
    subprocess.run([sys.executable, "-m", "rlkit", "play", run, "--out", run / "lap.mp4"], check=True)


if __name__ == "__main__":
    main()
