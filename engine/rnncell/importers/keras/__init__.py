"""Keras files: `.keras` archives, and HDF5 files with or without an architecture."""

from rnncell.importers.keras.files import read_archive, read_hdf5

__all__ = ["read_archive", "read_hdf5"]
