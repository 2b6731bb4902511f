# Two replicas with the demo model on the CPU, their database and bucket, and monitoring. compose.gpu.yaml adds the GPUs.
name: worldreel

x-service: &service
  restart: unless-stopped
  logging: {driver: local}  # which rotates

services:
  worldreel: &replica
    <<: *service
    build: ..
    image: worldreel:0.1.0
    environment:
      WORLDREEL_API_KEY: ${WORLDREEL_API_KEY:?choose an API key}
      WORLDREEL_DATABASE: postgresql://worldreel:${STORAGE_PASSWORD:?choose one for the database and the bucket}@database/worldreel
      WORLDREEL_STORE: s3://worldreel
      AWS_ENDPOINT_URL: http://bucket:8333
      AWS_ACCESS_KEY_ID: worldreel
      AWS_SECRET_ACCESS_KEY: ${STORAGE_PASSWORD}
      WORLDREEL_ADMIT: real-time
      WORLDREEL_DRAIN_TIMEOUT: "120"
      # Passed on if they are set.
      WORLDREEL_MODEL:
      WORLDREEL_RANKS:
      WORLDREEL_PRECISION:
      WORLDREEL_MAX_STREAMS:
      WORLDREEL_PEAK_TFLOPS:
      HF_TOKEN:
    volumes: ["data:/data", "hub:/hub"]
    depends_on:
      database: {condition: service_healthy}
      bucket: {condition: service_healthy}
    stop_grace_period: 150s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  worldreel-2:
    <<: *replica
    image: worldreel-2:0.1.0  # the same layers; two builds at once cannot write one name
    volumes: ["data-2:/data", "hub:/hub"]

  balancer:
    <<: *service
    image: haproxy:3.2
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["./balancer:/usr/local/etc/haproxy:ro"]

  database:
    <<: *service
    image: postgres:15
    environment:
      POSTGRES_USER: worldreel
      POSTGRES_PASSWORD: ${STORAGE_PASSWORD}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=worldreel]
      interval: 3s
      start_period: 2m

  bucket:
    <<: *service
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port asks for a password, so the others stay inside the container.
    command: [server, -s3, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0, -ip=127.0.0.1, -ip.bind=127.0.0.1, -master.peers=none]
    environment:
      AWS_ACCESS_KEY_ID: worldreel
      AWS_SECRET_ACCESS_KEY: ${STORAGE_PASSWORD}
    volumes: ["bucket:/data"]
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8333/healthz"]
      interval: 3s
      start_period: 2m

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    secrets: [worldreel_api_key]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    <<: *service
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

secrets:
  worldreel_api_key:
    environment: WORLDREEL_API_KEY

volumes:
  data:
  data-2:
  hub:
  database:
  bucket:
  prometheus:
  grafana:
