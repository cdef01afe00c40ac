"""One pass over a dataset, as a sharded call: which frames, in which shards, and what becomes of them."""
