"""The one loop over tiles: cut, compute, add into canvases. It knows nothing of stitching."""
