"""Holds output to a grammar, and keeps what a grammar costs within bounds."""
