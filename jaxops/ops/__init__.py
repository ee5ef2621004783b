"""The public ops: argument checks, derivative rules and what they save."""
