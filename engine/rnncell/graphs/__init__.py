"""Graphs: any ONNX model, under its own names.

    descriptor, description, limits, saved   what is said and stored about a graph
    arguments   checks a call's inputs
    analysis/   what can be told without running a graph: its tensors, states and sizes
    tracing/    turns a graph into a slot program
    audio/      makes a graph take and give samples, and joins graphs
    running/    the ways to run one
    planning    chooses among them
    streaming/  runs a graph a frame at a time

Only the first two lines are imported with `rnncell`. The rest needs onnx and ONNX Runtime.
"""
