"""What callers pass in and get back: errors, parameters, options and outputs."""
