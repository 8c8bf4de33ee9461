"""The recipe: what to make, as plain validated data."""
