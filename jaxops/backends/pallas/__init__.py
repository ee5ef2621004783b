"""What the Pallas back ends share: a `Sweep` or a `Product` describes a kernel, and either can run it."""
