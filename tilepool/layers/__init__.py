"""What the Linen and NNX modules share. Nothing here imports Flax."""
