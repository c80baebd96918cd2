"""Defines the size limits that the Pillow decoder and the graph decoder share."""

MAX_PIXELS = 120_000_000
MAX_DIMENSION = 1_000_000  # libpng's limit on the height and the width.
SIZE_LIMIT_CAUSE = f"the image exceeds the limit of {MAX_PIXELS:,} pixels, or of {MAX_DIMENSION:,} in height or width"
