# The decoder on NVIDIA GPUs: docker compose -f compose.yaml -f compose.gpu.yaml up --build
services:
  decode:
    build: {target: decode-gpu}
    environment:
      GUIDERAIL_KERNELS: triton
      GUIDERAIL_TP: ${GUIDERAIL_TP:-1}
    shm_size: 2gb  # For NCCL.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
