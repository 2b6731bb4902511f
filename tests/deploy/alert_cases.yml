# For `promtool test rules`. ALERTS lists every alert, so each case also shows that no other fires.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a busy server with a few faults raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="worldreel"}', values: 1x10 0 1x50}
      - {series: worldreel_ready, values: 0x9 1x50}
      - {series: worldreel_requests_running, values: 4x60}
      - {series: worldreel_requests_waiting, values: 25x60}
      - {series: worldreel_queue_limit, values: 32x60}
      - {series: worldreel_frames_total, values: 0x9 0+960x50}
      - {series: worldreel_rank_restarts_total, values: 0x20 1x10 2x30}
      - {series: 'worldreel_requests_total{kind="clip",outcome="completed"}', values: 0+20x60}
      - {series: 'worldreel_requests_total{kind="stream",outcome="failed"}', values: 0+1x60}
      - {series: 'worldreel_chunks_total{kind="stream"}', values: 0+80x60}
      - {series: worldreel_missed_deadlines_total, values: 0+3x60}
    promql_expr_test:
      - {expr: &fired 'group by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1h]))', eval_time: 1h, exp_samples: []}

  - name: an idle server without a queue raises nothing
    interval: 1m
    input_series:
      - {series: worldreel_ready, values: 1x60}
      - {series: worldreel_requests_running, values: 0x60}
      - {series: worldreel_requests_waiting, values: 0x60}
      - {series: worldreel_queue_limit, values: 0x60}
      - {series: worldreel_frames_total, values: 500x60}
      - {series: 'worldreel_requests_total{kind="clip",outcome="failed"}', values: 3x60}
      - {series: 'worldreel_chunks_total{kind="stream"}', values: 9x60}
      - {series: worldreel_missed_deadlines_total, values: 9x60}
    promql_expr_test:
      - {expr: *fired, eval_time: 1h, exp_samples: []}

  - name: scrapes fail
    interval: 1m
    input_series:
      - {series: 'up{job="worldreel"}', values: 1x5 0x5}
    promql_expr_test:
      - {expr: *fired, eval_time: 7m, exp_samples: []}
      - {expr: *fired, eval_time: 9m, exp_samples: [{labels: '{alertname="WorldreelDown"}', value: 1}]}

  - name: the ranks never come back, while clips keep their slots
    interval: 1m
    input_series:
      - {series: worldreel_ready, values: 1x5 0x30}
      - {series: worldreel_requests_running, values: 2x35}
      - {series: worldreel_frames_total, values: 500x35}
    promql_expr_test:
      - {expr: *fired, eval_time: 20m, exp_samples: []}
      - {expr: *fired, eval_time: 30m, exp_samples: [{labels: '{alertname="WorldreelNotReady"}', value: 1}]}

  - name: slots are held and frames stop
    interval: 1m
    input_series:
      - {series: worldreel_ready, values: 1x35}
      - {series: worldreel_requests_running, values: 2x35}
      - {series: worldreel_frames_total, values: 0+100x5 500x30}
    promql_expr_test:
      - {expr: *fired, eval_time: 15m, exp_samples: []}
      - {expr: *fired, eval_time: 25m, exp_samples: [{labels: '{alertname="WorldreelStalled"}', value: 1}]}

  - name: a third restart
    interval: 1m
    input_series:
      - {series: worldreel_rank_restarts_total, values: 0x10 1x10 2x10 3x10}
    promql_expr_test:
      - {expr: *fired, eval_time: 30m, exp_samples: []}
      - {expr: *fired, eval_time: 35m, exp_samples: [{labels: '{alertname="WorldreelRanksRestarting"}', value: 1}]}

  - name: a fifth of the requests fail
    interval: 1m
    input_series:
      - {series: 'worldreel_requests_total{kind="stream",outcome="completed"}', values: 0+8x20}
      - {series: 'worldreel_requests_total{kind="clip",outcome="failed"}', values: 0+2x20}
    promql_expr_test:
      - {expr: *fired, eval_time: 4m, exp_samples: []}
      - {expr: *fired, eval_time: 10m, exp_samples: [{labels: '{alertname="WorldreelRequestsFailing"}', value: 1}]}

  - name: a tenth of the live chunks are late, among many chunks of clips
    interval: 1m
    input_series:
      - {series: 'worldreel_chunks_total{kind="stream"}', values: 0+80x20}
      - {series: 'worldreel_chunks_total{kind="clip"}', values: 0+800x20}
      - {series: worldreel_missed_deadlines_total, values: 0+8x20}
    promql_expr_test:
      - {expr: *fired, eval_time: 9m, exp_samples: []}
      - {expr: *fired, eval_time: 15m, exp_samples: [{labels: '{alertname="WorldreelMissingDeadlines"}', value: 1}]}

  - name: the queue stays nearly full
    interval: 1m
    input_series:
      - {series: worldreel_requests_waiting, values: 26x10}
      - {series: worldreel_queue_limit, values: 32x10}
    promql_expr_test:
      - {expr: *fired, eval_time: 4m, exp_samples: []}
      - {expr: *fired, eval_time: 6m, exp_samples: [{labels: '{alertname="WorldreelQueueFilling"}', value: 1}]}
