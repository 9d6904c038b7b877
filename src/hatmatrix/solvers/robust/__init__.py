"""M, S and MM estimation."""
