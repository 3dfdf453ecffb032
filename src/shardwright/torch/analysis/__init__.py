"""What can be found out about a program without changing it, from the entries of the op registry."""
