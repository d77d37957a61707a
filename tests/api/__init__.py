"""The daemon's protocol: requests, connections, retries and ops that wait."""
