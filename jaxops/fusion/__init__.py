"""Finds patterns in a jaxpr, and puts one equation in place of each. Only `patterns/` knows the ops."""
