"""The Python client, the C++ client and the command line."""
