# On top of compose.yaml: the 14B on four GPUs. Its weights are for non-commercial use only.
services:
  worldreel:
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
