"""What survives a restart: the journal, checkpoints, backups and failing disks."""
