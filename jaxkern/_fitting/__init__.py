"""The entry points that solve, the model that they return, and the errors that explain a failure."""
