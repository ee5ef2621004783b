"""The max pool that fusion makes. XLA finds its gradient on a CPU from four full arrays of indices."""
