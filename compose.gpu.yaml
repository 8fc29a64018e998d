# The decoder on NVIDIA GPUs: docker compose -f compose.yaml -f compose.gpu.yaml up --build
# The image's torch is built for CUDA 13.0, which needs driver 580 or later. With no usable card, the decoder exits.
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
