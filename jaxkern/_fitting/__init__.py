"""The entry points that solve, the model that they give, and the wording of failures."""
