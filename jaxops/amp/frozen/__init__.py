"""Runs a function of ordinary arrays on quantised weights, unpacking each only where it is used."""
