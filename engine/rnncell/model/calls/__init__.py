"""A cell's calls: what they take, how it is checked, and what they cost."""
