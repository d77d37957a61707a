"""The entry points: the client, containers, batches, raw ops and backups."""
