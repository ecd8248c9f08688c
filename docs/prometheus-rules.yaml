# Example alerting rules for Prometheus. The figures are starting points.
groups:
  - name: ration
    rules:
      - alert: RationDown
        expr: absent(up{job="ration"} == 1)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: No replica answers, so calls that fail closed are refused.

      - alert: RationDatabaseAway
        expr: ration_database_up == 0
        for: 30s
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot reach Postgres."

      # Remove this rule where the storage is durable without fsync.
      - alert: RationDatabaseFsyncOff
        expr: ration_database_fsync == 0
        labels: {severity: ticket}
        annotations:
          summary: Postgres has fsync=off, so a power failure can lose acknowledged calls.

      - alert: RationCallsFailing
        expr: |
          sum(rate(ration_calls_total{result=~"overloaded|unavailable|internal"}[5m]))
            / sum(rate(ration_calls_total[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail."

      - alert: RationSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(ration_call_duration_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: One call in a hundred takes over 100 ms. Look at commit times in Postgres.

      - alert: RationQueueLong
        expr: avg_over_time(ration_queue_depth[5m]) > 2000
        labels: {severity: ticket}
        annotations:
          summary: "Calls reach {{ $labels.instance }} faster than it commits them."

      - alert: RationPaused
        expr: sum(rate(ration_refusals_total{reason="paused"}[5m])) > 0
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: A pause has been refusing calls for an hour.

      - alert: RationReservationsExpiring
        expr: |
          sum(rate(ration_expiries_total[15m]))
            / sum(rate(ration_calls_total{call="reserve",result="ok"}[15m])) > 0.05
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: A backend does not settle its calls, or its ttl is too short.

      - alert: RationEstimatesTooLow
        expr: |
          sum by (caller) (rate(ration_actual_tokens_total[1h]))
            / (sum by (caller) (rate(ration_estimated_tokens_total[1h])) > 0) > 1.2
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.caller }} uses more than it reserves, so its users can pass their limits."

      - alert: RationReportsLagging
        expr: max(ration_rollup_lag_seconds) > 120
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: The rollup is failing or cannot keep up, so top and the dashboard are out of date.

      - alert: RationWebhookFailing
        expr: sum(increase(ration_alert_posts_total{result="failed"}[15m])) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Budget alerts are not reaching the webhook.
