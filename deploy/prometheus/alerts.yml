groups:
  - name: worldreel
    rules:
      - alert: WorldreelDown
        expr: up{job="worldreel"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server is down, is still downloading its model, or refuses the scraper's key.

      - alert: WorldreelNotReady
        expr: worldreel_ready == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The ranks have not been ready for 15 minutes.

      # A server that only waits for its viewers makes no chunks either, but never for this long.
      - alert: WorldreelStalled
        expr: >-
          worldreel_requests_running > 0 and worldreel_ready == 1 and increase(worldreel_frames_total[5m]) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests hold slots, and no frame is made.

      - alert: WorldreelRanksRestarting
        expr: increase(worldreel_rank_restarts_total[1h]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: The ranks were replaced three times within an hour.

      - alert: WorldreelRequestsFailing
        expr: >-
          sum without (kind, outcome) (rate(worldreel_requests_total{outcome="failed"}[15m]))
          / sum without (kind, outcome) (rate(worldreel_requests_total[15m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than 10% of clips and streams fail.

      - alert: WorldreelMissingDeadlines
        expr: >-
          rate(worldreel_missed_deadlines_total[5m])
          / ignoring (kind) rate(worldreel_chunks_total{kind="stream"}[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of live chunks are late.

      - alert: WorldreelQueueFilling
        expr: worldreel_requests_waiting > 0.8 * worldreel_queue_limit
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The queue is more than 80% full.
