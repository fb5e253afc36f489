"""What sequences remember between steps, and the prefix cache over it. Plain Python over integers."""
