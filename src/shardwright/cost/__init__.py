"""What devices there are, and how long work takes on them."""
