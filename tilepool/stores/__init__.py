"""Arrays of other libraries, in memory or on disk, and the one way to read them."""
