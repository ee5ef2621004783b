"""Any function that treats rows apart, run a block of rows at a time. Only `fuse=True` makes this op."""
