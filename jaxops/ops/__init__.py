"""A folder for each family of ops, with all that is particular to it. See docs/contributing/internals.md."""
