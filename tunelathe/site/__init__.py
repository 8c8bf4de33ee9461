"""The site file: where to run, and what recipes may touch. It belongs to the operator, never to a recipe's author."""
