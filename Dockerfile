# PyPI's torch brings the CUDA libraries, and NVIDIA's container runtime the driver. The same image runs on a CPU.
FROM python:3.12-slim-bookworm

# Triton and torch.compile build code at run time; the Python headers come with the base image.
# tini passes signals on, and reaps the compiler's workers when a rank is killed.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/*

# A layer of its own: several GB that seldom change.
RUN pip install --no-cache-dir torch==2.13.0

# `flash` is FlashAttention-3, which Hopper cards use, and `fleet` is PostgreSQL's driver. EXTRAS="" leaves both out.
ARG EXTRAS="[flash,fleet]"
COPY pyproject.toml README.md LICENSE /src/
COPY engine /src/engine
COPY server /src/server
COPY worldreel /src/worldreel
RUN pip install --no-cache-dir torch==2.13.0 "/src${EXTRAS}" \
    && rm -r /src \
    && useradd --uid 10001 --user-group --create-home worldreel \
    && install -d -o worldreel -g worldreel /data /hub

# Some clusters mount the driver under /usr/local/nvidia without telling the linker.
ENV WORLDREEL_HOST=0.0.0.0 \
    WORLDREEL_PORT=8000 \
    WORLDREEL_DATA_DIR=/data \
    HF_HOME=/hub \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

USER 10001
WORKDIR /data
VOLUME ["/data", "/hub"]
EXPOSE 8000

# A first start downloads and compiles the model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=3h \
    CMD ["python", "-c", "import os, httpx; httpx.get('http://127.0.0.1:' + os.environ['WORLDREEL_PORT'] + '/ready', trust_env=False).raise_for_status()"]

ENTRYPOINT ["tini", "--", "worldreel"]
CMD ["serve"]
