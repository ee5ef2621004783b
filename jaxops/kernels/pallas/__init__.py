"""What the Pallas back ends share: each memory-bound stage as a `Sweep`, which either of them can run."""
