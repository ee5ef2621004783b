"""What every part needs: dtypes, argument checks, settings, and what differs between JAX's versions."""
