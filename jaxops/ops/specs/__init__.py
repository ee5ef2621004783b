"""What an op's spec is made of. Each spec is in its op's folder, and `jaxops.ops.registry` lists them."""
