"""The commands of `cism`, with their flags and progress. Each command has `add_arguments` and `run`."""
