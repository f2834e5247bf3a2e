"""The door: reads what a user passes, once, into a `Problem`."""
