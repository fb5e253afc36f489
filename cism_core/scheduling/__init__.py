"""Decides what each step computes. Plain Python over integers: it knows nothing of models or text."""
