global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: worldreel
    authorization:
      credentials_file: /run/secrets/worldreel_api_key
    static_configs:
      - targets: ["worldreel:8000", "worldreel-2:8000"]
