"""A small ext4 disk on a loop device, which can be filled up or lose its power. It takes root."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests import optional

DISK_BYTES = 16 * 2**20


class Disk:
    def __init__(self, image, folder):
        self.image = image
        self.folder = folder

    def fill(self):
        """Returns the file that takes all the free space."""
        filler = self.folder / "filler"
        for _ in range(2):  # a flush gives back what was set aside for delayed writes
            with filler.open("ab", buffering=0) as file:
                with pytest.raises(OSError, match="No space"):
                    _write_for_ever(file)
                os.fsync(file.fileno())
        return filler

    def copy_as_after_a_power_cut(self, target):
        """Copy the files as the device has them.

        What was written and not flushed is in the memory of the mounted file system alone, for
        half a minute. The image lacks it, as a real disk would.
        """
        image = shutil.copy(self.image, target.with_suffix(".img"))
        with _mounted(image, target.with_suffix(".mount")) as folder:
            shutil.copytree(folder, target)
        return target


@contextmanager
def new_disk(parent):
    if sys.platform != "linux" or os.geteuid() != 0:
        optional.missing("the right to mount a loop device")
    image = parent / "disk.img"
    with image.open("wb") as file:
        file.truncate(DISK_BYTES)
    subprocess.run([optional.program("mkfs.ext4"), "-q", "-b4096", "-m0", image], check=True)
    with _mounted(image, parent / "disk") as folder:
        yield Disk(image, folder)


@contextmanager
def _mounted(image, folder):
    folder.mkdir()
    subprocess.run([optional.program("mount"), "-o", "loop,commit=600", image, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def _write_for_ever(file):
    while True:
        file.write(bytes(4096))
