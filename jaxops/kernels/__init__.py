"""The kernels of each implementation. Its package has a `KERNELS` table from stage types to kernels."""
