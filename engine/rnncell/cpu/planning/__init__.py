"""From a descriptor and a call's size to packed weights, memory regions and a program of ops."""
