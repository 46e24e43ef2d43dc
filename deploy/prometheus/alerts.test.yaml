rule_files: [alerts.yaml]
tests:
  - name: a healthy pair raises nothing
    interval: 1m
    input_series:
      - {series: 'truetally_leader{instance="a"}', values: 1+0x60}
      - {series: 'truetally_leader{instance="b"}', values: 0+0x60}
      - {series: 'truetally_lag_seconds{instance="a"}', values: 0+0x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 45m, exp_samples: []}

  - name: two standbys are no leader
    interval: 1m
    input_series:
      - {series: 'truetally_leader{instance="a"}', values: 0+0x60}
      - {series: 'truetally_leader{instance="b"}', values: 0+0x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="TruetallyNoLeader"}', value: 1}]

  - name: an unknown lag is not taken for none
    interval: 1m
    input_series:
      - {series: 'truetally_leader{instance="a"}', values: 1+0x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="TruetallyLagUnknown"}', value: 1}]

  - name: full receipts are normal and a nearly full row is not
    interval: 1m
    input_series:
      - {series: 'truetally_ceiling_used{ceiling="max_receipts"}', values: 100+0x60}
      - {series: 'truetally_ceiling_limit{ceiling="max_receipts"}', values: 100+0x60}
      - {series: 'truetally_ceiling_used{ceiling="max_row_bytes"}', values: 90+0x60}
      - {series: 'truetally_ceiling_limit{ceiling="max_row_bytes"}', values: 100+0x60}
    promql_expr_test:
      - expr: count by (alertname, ceiling) (ALERTS{alertstate="firing", ceiling!=""})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TruetallyNearCeiling", ceiling="max_row_bytes"}', value: 1}
