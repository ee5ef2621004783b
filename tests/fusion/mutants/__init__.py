"""A seeded generator of programs: mutated spellings of each pattern, under JAX's transformations."""
