"""Work across models: comparison and the full analysis."""
