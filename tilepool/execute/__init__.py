"""Three ways to run the same passes: in memory, over a mesh, and between stores."""
