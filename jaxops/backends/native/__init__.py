"""Loads the libraries built from `ffi/`, and calls their handlers."""

from jaxops.backends.native import cpu, cuda

# A stored executable calls the handlers without ever being lowered in this process.
cpu.register_early()
cuda.register_early()
