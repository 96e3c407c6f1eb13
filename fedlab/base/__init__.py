"""What every layer uses: errors, tensors, the codec, randomness, and reading a file."""
