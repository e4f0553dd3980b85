"""Growing one tree: choosing the nodes to split, and computing the leaf values."""
