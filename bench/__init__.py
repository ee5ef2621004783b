"""Speed and accuracy measurements. Run `python -m bench --help`."""
