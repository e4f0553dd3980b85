"""Training engines: each stores the rows, and runs the tree grower's batched tasks on them."""
