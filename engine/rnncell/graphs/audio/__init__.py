"""Audio in and audio out, and pipelines of several models, as rewrites from ONNX to ONNX.

    shipped     the descriptors of published models, and which of them fits a file
    signature   how a stream of samples is laid out
    stepping    cuts samples into hops, and deals with unused samples, the delay and the end
    nodes       adds nodes to a model
    forms       turns a frame into what a model takes, and its output into a frame
    rewriting   makes a model take one hop of samples, with its buffers as states
    joining     makes one model of several
    planning    puts these together

The first three need no onnx.
"""
