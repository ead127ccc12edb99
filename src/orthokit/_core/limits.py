"""The largest inputs that the command takes. Anything larger is refused before it is read."""

MOST_PIXELS = 300_000_000
"""In one image file. The largest phone cameras have 200 million."""
MOST_CLASSES = 100_000
LARGEST_SIDE = 4096
"""Of a model's input, in pixels."""
MOST_ARCHIVE_BYTES = 32 * 2**30
"""Of an ``.npz`` file's arrays, unpacked."""
MOST_TABLE_BYTES = 2**30
MOST_CONFIG_BYTES = 2**20
MOST_ARCHIVE_FILES = 5_000_000
"""Files and folders in a zip or tar file."""
MOST_UNPACKED_RATIO = 100
"""Of a zip or tar file's contents to its own size, once they pass ``ALWAYS_UNPACKED_BYTES``."""
ALWAYS_UNPACKED_BYTES = 2**30
SPARE_DISK_BYTES = 2**30
"""Unpacking stops before it leaves less than this free."""
