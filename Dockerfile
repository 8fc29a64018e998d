# Four images: `compiler`, which has no torch, `decode`, `decode-gpu` and `router`. None runs as root.
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
RUN useradd --uid 1000 --create-home guiderail && install -d -o guiderail /data

FROM base AS router
RUN pip install smg==1.13.0
USER guiderail
EXPOSE 8000
ENTRYPOINT ["smg", "launch"]

FROM base AS service
ENV GUIDERAIL_HOST=0.0.0.0 GUIDERAIL_DATA_DIR=/data HF_HOME=/data/huggingface NUMBA_CACHE_DIR=/data/kernels
COPY . /src
ENTRYPOINT ["guiderail"]

FROM service AS compiler
RUN pip install --constraint /src/constraints.txt '/src[compiler]'
USER guiderail
EXPOSE 8081 5570
CMD ["compiler"]

FROM service AS decode-gpu
ENV TRITON_CACHE_DIR=/data/triton
# Triton builds its launchers with a C compiler. CUDA's libraries come with torch, and humming-kernels' extra adds the
# compiler for its 4-bit products.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install --constraint /src/constraints.txt '/src[serve]' 'humming-kernels[cu13]'
USER guiderail
EXPOSE 8000
CMD ["decode"]

FROM service AS decode
# Numba's threads need OpenMP.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
# An index that has the CPU build of torch saves several GB.
ARG TORCH_INDEX_URL=
RUN pip install --constraint /src/constraints.txt --no-deps ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
RUN pip install --constraint /src/constraints.txt '/src[serve]'
USER guiderail
EXPOSE 8000
CMD ["decode"]
