# From the repository's root:  docker build -f deploy/docker/cpu.Dockerfile -t thinwire:0.1.0 .
FROM debian:bookworm-slim AS build
COPY scripts/install-packages /src/scripts/install-packages
RUN /src/scripts/install-packages build
COPY . /src
RUN /src/deploy/docker/compile /image

FROM debian:bookworm-slim
COPY --from=build /image /
RUN apt-get update && xargs -a /packages apt-get install -y --no-install-recommends && \
    rm -r /packages /var/lib/apt/lists/* && ldconfig
USER 65532:65532
CMD ["thinwire", "--help"]
