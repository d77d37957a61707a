"""TensorFlow's protocol, without TensorFlow. tests/parameter_server uses the real client."""
