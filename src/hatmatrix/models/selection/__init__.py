"""Linear fits whose terms are chosen from the data."""
