"""The machine that the process runs on: its cores, its memory and the C heap."""
