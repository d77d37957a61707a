"""How ops reach a daemon or a cluster: connections, framing, retries and routing."""
