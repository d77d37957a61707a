# From the root of the repository: docker build -f deploy/Dockerfile -t tensoryard .
ARG BASE=docker.io/library/debian:12-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends make
WORKDIR /source
# The packages first, so that a change of code reuses this layer.
COPY tools/install-packages tools/
COPY tools/packages/build.txt tools/packages/package.txt tools/packages/
RUN tools/install-packages build package
COPY . .
RUN make deb && bazel shutdown && mv out/tensoryard_*.deb /tensoryard.deb && rm -rf /root/.cache

FROM ${BASE}
RUN --mount=type=bind,from=build,source=/tensoryard.deb,target=/tmp/tensoryard.deb \
    apt-get update \
    && apt-get install --yes --no-install-recommends /tmp/tensoryard.deb \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 7470 --user-group --no-create-home --shell /usr/sbin/nologin tensoryard \
    && install --directory --owner tensoryard --group tensoryard /data

# It starts only once it is also given TENSORYARD_TOKENS, or TENSORYARD_ALLOW_ANONYMOUS=1.
ENV TENSORYARD_LISTEN=0.0.0.0:7470 TENSORYARD_HTTP=0.0.0.0:7471 TENSORYARD_DATA_DIR=/data
USER 7470:7470
VOLUME /data
EXPOSE 7470 7471
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["tensoryard", "health"]
STOPSIGNAL SIGTERM
ENTRYPOINT ["tensoryard-server"]
