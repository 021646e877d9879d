"""Streams of graphs. Whatever the file is, a stream runs a *frame graph* once for each frame.

A frame graph is an ONNX model with fixed shapes, whose states are inputs and outputs.

    signature   how a graph's frames and states are laid out; it needs no onnx
    frame_graph what a stream runs
    framing     finds the frame graph: the file's own, or a rewritten one
    rewriting/  makes one from a graph that takes a whole sequence
    stepping    runs one over many frames and streams
    checking    holds a stream to the whole-sequence graph
    planning    puts these together
"""
