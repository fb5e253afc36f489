"""Measurements of speed, memory and quality. Each is run as `python -m bench.NAME`, or through make."""
