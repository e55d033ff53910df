# From the repository's root:  docker build -f deploy/docker/cuda.Dockerfile -t thinwire-cuda:0.1.0 .
ARG CUDA=13.0.0

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
COPY scripts/install-packages /src/scripts/install-packages
RUN /src/scripts/install-packages build
COPY . /src
RUN /src/deploy/docker/compile /image

# This flavour has cuBLAS and NCCL, at versions that it pins: hence --no-upgrade.
FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04
COPY --from=build /image /
RUN apt-get update && xargs -a /packages apt-get install -y --no-install-recommends --no-upgrade && \
    rm -r /packages /var/lib/apt/lists/* && ldconfig
USER 65532:65532
CMD ["thinwire", "--help"]
