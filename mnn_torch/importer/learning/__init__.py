"""Which of a file's numbers were learned. The file does not say, so their use, values and names have to."""
