"""The one matrix product: its number types, its packed weights, its tile and its loops."""
