groups:
  - name: tensoryard
    rules:
      - alert: TensoryardDown
        expr: up{job="tensoryard"} == 0 or tensoryard_serving == 0
        for: 5m
      - alert: TensoryardDiskRefusesWrites
        expr: tensoryard_journal_writable == 0
        for: 1m
      - alert: TensoryardMemoryNearLimit
        expr: tensoryard_memory_used_bytes / tensoryard_memory_limit_bytes > 0.9
        for: 10m
      - alert: TensoryardQuotaNearLimit
        expr: tensoryard_quota_used_bytes / tensoryard_quota_limit_bytes > 0.9
        for: 10m
      - alert: TensoryardSecretsNotReloaded
        expr: tensoryard_secrets_stale == 1
        for: 1m
      - alert: TensoryardCannotReachEtcd
        expr: tensoryard_cluster_has_lease == 0
        for: 1m
      - alert: TensoryardEtcdRefusesWrites
        expr: tensoryard_cluster_etcd_writable == 0
        for: 1m
      - alert: TensoryardShardHasNoPrimary
        expr: max by (job, shard) (tensoryard_shard_daemons{role="primary"}) == 0
        for: 1m
      - alert: TensoryardDaemonIsStuck
        expr: max by (job, shard) (tensoryard_shard_stuck_daemons) > 0
        for: 5m
      - alert: TensoryardShardHasNoStandby
        expr: max by (job, shard) (tensoryard_shard_daemons{role="in_sync"}) == 0
        for: 30m
