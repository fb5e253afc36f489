"""One module or folder for each protocol or family of routes. They only translate."""
