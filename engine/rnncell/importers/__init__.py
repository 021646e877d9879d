"""Readers of other programs' model files.

Each format's reader makes a `Source`. `choice` picks from it what the user asked for, which ends
in a descriptor and named arrays.
"""
