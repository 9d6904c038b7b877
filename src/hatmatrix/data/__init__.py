"""Sources of chunks: arrays, frames, files and clusters."""
