"""Finds out whether a graph is a chain of layers, by running it on tags in place of values.

Exporters spell one model in many ways, with transposes, reshapes and slices between the nodes that
compute. So no patterns are matched. Each element of x gets a number, its tag, and the graph's own
operators move the tags about. The tags that reach a node show which elements it really takes.

Read `tags` first, then `trace`, which hands each node to `moves`, `layers` or `stack`.
"""
