"""Energy and force statistics, from accumulators that merge exactly."""
