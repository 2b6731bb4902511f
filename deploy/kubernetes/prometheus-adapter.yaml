# Values for the prometheus-adapter Helm chart. Prometheus must label each replica's series with `namespace` and `pod`.
rules:
  custom:
    - seriesQuery: worldreel_demand{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
