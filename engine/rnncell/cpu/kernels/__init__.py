"""The compiled code. Nothing here checks its arguments, or knows of descriptors."""
