"""The pieces of work that the stages are made of."""
