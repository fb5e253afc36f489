"""What a model is, and what a step asks of it. Data only."""
