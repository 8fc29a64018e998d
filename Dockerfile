# Two images: `compiler`, which has no torch, and `decode`.
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 \
    GUIDERAIL_HOST=0.0.0.0 GUIDERAIL_DATA_DIR=/data HF_HOME=/data/huggingface NUMBA_CACHE_DIR=/data/kernels
RUN useradd --create-home guiderail && install -d -o guiderail /data
COPY . /src
ENTRYPOINT ["guiderail"]

FROM base AS compiler
RUN pip install --constraint /src/constraints.txt '/src[compiler]'
USER guiderail
EXPOSE 8081 5570
CMD ["compiler"]

FROM base AS decode
# Numba's threads need OpenMP.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
RUN pip install --constraint /src/constraints.txt '/src[serve]'
USER guiderail
EXPOSE 8000
CMD ["decode"]
