"""Loads the libraries built from `ffi/`, and calls their handlers."""
