"""Automatic mixed precision: autocast and loss scaling."""
