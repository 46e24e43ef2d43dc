# docs/runbook.md has a row for each alert. The rules take the scraped series to be one
# installation's: with several, add the label that tells them apart to each aggregation.
groups:
  - name: truetally
    rules:
      - alert: TruetallyNoLeader
        expr: absent(truetally_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No projector holds the lease. Answers stay exact, and get slower.
      - alert: TruetallyNoStandby
        expr: count(truetally_leader) < 2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: No projector stands by.
      - alert: TruetallyLagging
        expr: max(truetally_lag_seconds) > 60
        # Past the snapshot window, five minutes by default, everything is recounted.
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The projector is more than a minute behind.
      - alert: TruetallyLagUnknown
        expr: absent(truetally_lag_seconds) and on () max(truetally_leader) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The leader has not been able to read the change stream.
      - alert: TruetallyOplogHeadroomLow
        expr: min(truetally_oplog_headroom_seconds) < 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An outage of under an hour would cost a recount of every tenant.
      - alert: TruetallyMismatch
        expr: sum(increase(truetally_mismatches_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: An audit found wrong stored counts. They are repaired; find who changed them.
      - alert: TruetallyProjectsNotFresh
        expr: sum by (catalogue, lifecycle) (truetally_projects{lifecycle!="Fresh"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} enabled tenants are {{ $labels.lifecycle }}."
      - alert: TruetallyRollupsNotFresh
        expr: sum by (state) (truetally_rollups{state!="Fresh"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} rollups are {{ $labels.state }}, and are answered live."
      - alert: TruetallyRollupMismatch
        expr: max by (rollup) (truetally_rollup_differing_rows) > 0
        labels: {severity: critical}
        annotations:
          summary: "The last audit of {{ $labels.rollup }} found wrong rows. They are repaired."
      - alert: TruetallyReadsFallingBack
        expr: >-
          sum(rate(truetally_reads_total{source="AuthoritativeFallback",
          reason!~"LiveRequested|NotEnabled|Shadow|NoRollup|UnsupportedPipeline"}[10m]))
          / sum(rate(truetally_reads_total[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More than a fifth of reads are counted live.
      - alert: TruetallyStreamRestarting
        expr: sum(increase(truetally_stream_restarts_total[1h])) > 3
        labels: {severity: warning}
        annotations:
          summary: The stream keeps restarting, and each restart recounts every tenant.
      - alert: TruetallyOperationAbandoned
        expr: max(truetally_abandoned_operations) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An operation or fence was abandoned, and the projector cannot finish it.
      - alert: TruetallyNearCeiling
        # Receipts and checkpoints are meant to sit at theirs.
        expr: >-
          truetally_ceiling_used{ceiling!~"max_receipts|max_checkpoints"}
          / truetally_ceiling_limit > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A tenant is near {{ $labels.ceiling }}."
      - alert: TruetallyRetentionBehind
        expr: >-
          truetally_ceiling_used{ceiling=~"max_receipts|max_checkpoints"}
          / truetally_ceiling_limit > 1.5
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A tenant stays far above {{ $labels.ceiling }}."
      - alert: TruetallySidecarErrors
        expr: >-
          sum(rate(truetally_http_requests_total{status=~"5.."}[5m]))
          / sum(rate(truetally_http_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The sidecar fails more than one request in twenty.
