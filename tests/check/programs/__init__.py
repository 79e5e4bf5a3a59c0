"""Training programs, each with what a check must find in it."""
