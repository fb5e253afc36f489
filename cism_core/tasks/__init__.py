"""What a sequence is for: what it asks of each step, and what it makes of the answer."""
