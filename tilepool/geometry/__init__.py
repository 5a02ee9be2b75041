"""Static geometry: arguments become small frozen values, with no array code."""
