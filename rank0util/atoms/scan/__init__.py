"""One pass over a dataset: what to read, what is known from earlier runs, and who reads the rest."""
