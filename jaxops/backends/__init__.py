"""What kernels are built from. Nothing here knows an op: each op's kernels are in its own folder."""
