"""Laying a computation out as instructions, once for each form."""
