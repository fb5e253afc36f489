"""The terminal commands beside `serve` and `prepare`. Each module has `add_arguments` and `run`."""
