"""Internal. Restores optimizer state and weights that the libraries' own loads lose."""
