"""Models that take audio: the `audio` field of a descriptor, and samples."""
