"""Reads and checks what a user passes, once, and makes a `Problem` of it."""
