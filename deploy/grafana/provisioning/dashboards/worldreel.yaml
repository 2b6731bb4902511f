apiVersion: 1
providers:
  - name: Worldreel
    type: file
    options:
      path: /etc/grafana/dashboards
