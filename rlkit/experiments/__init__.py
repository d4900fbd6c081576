"""What is made from finished runs: result files, plots and videos."""
