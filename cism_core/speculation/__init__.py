"""Guesses at the next tokens, and what checking them is worth."""
