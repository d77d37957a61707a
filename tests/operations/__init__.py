"""Running a daemon: starting it, tokens, TLS, proxies and monitoring."""
