"""Rewrites a graph that takes a whole sequence into one that takes a frame and carries states.

Each node is traced by itself, on a short sequence whose elements are labelled with their steps.
The labels of its results show where time has gone, and whether the node mixes steps.

    timeline     where each step lies in a tensor
    probing      traces one node
    writer       the new graph, and the states that it adds
    framewise    nodes that take each step by itself
    windows      convolutions and pools over time
    recurrences  recurrent nodes and scans
    rewriter     walks the graph
"""

from rnncell.graphs.streaming.rewriting.rewriter import Rewriter

__all__ = ["Rewriter"]
