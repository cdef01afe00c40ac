"""What every other package may use: errors, the log, progress, limits and optional imports."""
