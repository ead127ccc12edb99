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
