"""Models as their frameworks' users write them, each with a twin in PyTorch on the same parameters."""
