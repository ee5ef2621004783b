"""Tracing, and reading, walking and evaluating jaxprs. It knows no op."""
