"""What runs a program: the runner and its threads."""
