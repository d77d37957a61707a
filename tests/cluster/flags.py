"""Daemon flags that the cluster tests share."""

# The shortest lease, and a message limit that makes modest data take many pages.
QUICK = "--etcd-lease=2", "--max-message-size=1MiB", "--memory-limit=1GiB"
