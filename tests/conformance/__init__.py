"""Cases recorded from TensorFlow, and their replay. See README.md."""
