"""Arrays only: moments, rank, threads and compiled loops."""
