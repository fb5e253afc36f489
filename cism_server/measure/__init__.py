"""Timing a model on this machine, for the routes and for `cism bench`."""
