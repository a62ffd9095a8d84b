# Build from the repository's root. docs/deploy.md describes both images.
#   docker build -f docker/Dockerfile --target demo -t rayquota-demo .
#   docker build -f docker/Dockerfile -t rayquota-xdit .
ARG CUDA_VERSION=13.0.2
ARG RAY_VERSION=2.61.0
ARG TORCH_VERSION=2.14.1


FROM python:3.12-bookworm AS wheel
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src


# The demo on simulated cards. It needs no GPU, driver or container toolkit.
FROM python:3.12-slim-bookworm AS demo
ARG RAY_VERSION
ARG TORCH_VERSION
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir /wheels/rayquota-*.whl \
        "ray==$RAY_VERSION" "torch==$TORCH_VERSION" numpy \
    && pip uninstall --yes triton \
    && useradd --create-home --uid 1000 demo
COPY examples/demo.py /opt/rayquota/examples/
USER 1000
WORKDIR /opt/rayquota
CMD ["python", "examples/demo.py"]


FROM nvidia/cuda:$CUDA_VERSION-devel-ubuntu24.04 AS environment
ARG RAY_VERSION
ARG TORCH_VERSION
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN pip install --no-cache-dir "torch==$TORCH_VERSION" numpy ninja packaging psutil setuptools wheel

# flash-attn must be compiled against this torch, whose headers refuse the C++17 that it asks for.
ARG FLASH_ATTN_VERSION=2.8.3.post2
ARG FLASH_ATTN_CUDA_ARCHS="80;90"
ARG MAX_JOBS=4
WORKDIR /flash-attn
RUN pip download --no-cache-dir --no-deps --no-build-isolation "flash-attn==$FLASH_ATTN_VERSION" \
    && tar --extract --strip-components=1 --file flash_attn-*.tar.gz \
    && sed --in-place 's/-std=c++17/-std=c++20/' setup.py \
    && FLASH_ATTENTION_FORCE_BUILD=TRUE pip install --no-cache-dir --no-build-isolation . \
    && rm -rf ./*

RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/rayquota-*.whl)[xfuser]" \
        "ray[serve]==$RAY_VERSION" "torch==$TORCH_VERSION" "xfuser==0.7.*"


# rayquota, Ray, torch, xfuser and flash-attn, for real cards.
FROM nvidia/cuda:$CUDA_VERSION-base-ubuntu24.04 AS xdit
# Triton compiles C as it runs, and KubeRay's probes can call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc python3-dev wget \
    && rm -rf /var/lib/apt/lists/*
COPY --from=environment /opt/venv /opt/venv
COPY examples /opt/rayquota/examples
ENV PATH=/opt/venv/bin:$PATH PYTHONPATH=/opt/rayquota
USER 1000
WORKDIR /opt/rayquota
CMD ["rayquota", "doctor"]
