"""Pooling inside boxes. The image is seen as rows of channels, which a few boxes at a time read."""
