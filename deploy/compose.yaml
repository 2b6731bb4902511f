# The server, Prometheus and Grafana, with the demo model on the CPU. compose.gpu.yaml adds the GPUs.
name: worldreel

services:
  worldreel:
    build: ..
    image: worldreel:0.1.0
    environment:
      WORLDREEL_API_KEY: ${WORLDREEL_API_KEY:?choose an API key}
      WORLDREEL_DRAIN_TIMEOUT: "120"
      # Passed on if they are set.
      WORLDREEL_MODEL:
      WORLDREEL_RANKS:
      WORLDREEL_PRECISION:
      WORLDREEL_MAX_STREAMS:
      WORLDREEL_PEAK_TFLOPS:
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["data:/data", "hub:/hub"]
    stop_grace_period: 150s
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: &rotated
      driver: local

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [worldreel_api_key]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped
    logging: *rotated

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/worldreel.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped
    logging: *rotated

secrets:
  worldreel_api_key:
    environment: WORLDREEL_API_KEY

volumes:
  data:
  hub:
  prometheus:
  grafana:
