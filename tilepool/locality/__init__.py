"""What each operation reads, and how to compute a window of it.

Importing the package registers the rules of JAX's primitives.
"""

from tilepool.locality import families

__all__ = ["families"]
