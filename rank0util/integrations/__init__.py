"""Launchers that run a trainer, unmodified, with its data scan done by rank0util."""

from rank0util.integrations.launcher import keep_ranks_on_the_cpu

__all__ = ["keep_ranks_on_the_cpu"]
