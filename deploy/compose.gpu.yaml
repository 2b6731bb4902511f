# On top of compose.yaml: the 14B on four GPUs. Its weights are for non-commercial use only.
services:
  worldreel: &on-gpus
    environment:
      WORLDREEL_DEVICE: cuda
      WORLDREEL_MODEL: ${WORLDREEL_MODEL:-robbyant/lingbot-world-v2-14b-causal-fast-diffusers}
      WORLDREEL_RANKS: ${WORLDREEL_RANKS:-4}
    # NCCL needs shared memory and pinned pages.
    shm_size: 16gb
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  # The first replica takes the first four cards. This one starts only with --profile eight-gpus.
  worldreel-2:
    <<: *on-gpus
    profiles: [eight-gpus]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["4", "5", "6", "7"]
              capabilities: [gpu]
