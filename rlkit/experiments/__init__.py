"""Work that spans runs: sweeps, Ray Tune, cloning, result files, plots and videos."""
