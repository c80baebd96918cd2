"""One reader for each layout of labeled images. `layouts` selects among them."""
