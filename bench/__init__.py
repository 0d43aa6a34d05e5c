"""Times compiled training steps on a GPU, beside PyTorch and Transformer Engine."""
