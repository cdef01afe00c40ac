"""Launchers that run a trainer, unmodified, with its data scan done by rank0util."""
