"""Neighbor statistics: engines that count, and a tally of their counts that merges."""
