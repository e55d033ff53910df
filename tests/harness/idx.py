"""Tiny data sets in MNIST's file format."""

import gzip
import struct

import numpy as np


def idx_bytes(array):
    header = struct.pack(f">3BB{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_data_set(folder, *, train=512, test=128, side=12, classes=4, gzipped=False, dotted=False):
    """Writes noisy copies of one pattern per class: easy to learn, and the same on every call."""
    random = np.random.default_rng(0)
    patterns = random.integers(0, 128, (classes, side, side))
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", train), ("t10k", test)):
        labels = random.integers(0, classes, count)
        images = patterns[labels] + random.integers(0, 128, (count, side, side))
        for kind, array in (("images", images), ("labels", labels)):
            name = f"{split}-{kind}{'.' if dotted else '-'}idx{array.ndim}-ubyte"
            if gzipped:
                (folder / f"{name}.gz").write_bytes(gzip.compress(idx_bytes(array)))
            else:
                (folder / name).write_bytes(idx_bytes(array))
    return folder
