# Any image with Python 3.14 and its venv module will do.
ARG BASE=python:3.14-slim

FROM ${BASE} AS build
WORKDIR /src
COPY constraints.txt .
RUN python3 -m venv /opt/rnnserve \
    && /opt/rnnserve/bin/pip install --no-cache-dir --constraint constraints.txt --upgrade pip
COPY . .
# Extras to install, such as plot.
ARG EXTRAS=
RUN /opt/rnnserve/bin/pip install --no-cache-dir \
    --constraint constraints.txt --build-constraint constraints.txt ".${EXTRAS:+[${EXTRAS}]}"

FROM ${BASE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data rnnserve \
    && install -d -o rnnserve -g rnnserve -m 770 /data
COPY --from=build /opt/rnnserve /opt/rnnserve

# Kernels are compiled where the image runs, for that CPU, and cached on the volume.
# Listening on all addresses needs a key: set RNNSERVE_ADMIN_KEY.
ENV PATH=/opt/rnnserve/bin:$PATH \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1 \
    NUMBA_CACHE_DIR=/data/kernel-cache \
    RNNSERVE_DATA_DIR=/data \
    RNNSERVE_HOST=0.0.0.0 \
    RNNSERVE_PORT=8000

# Numeric, so that Kubernetes can tell that it is not root.
USER 10001:10001
# Under a read-only root with no /tmp, Python keeps its temporary files in this directory.
WORKDIR /data
VOLUME /data
EXPOSE 8000

HEALTHCHECK --interval=15s --timeout=5s --start-period=2m \
    CMD ["python3", "-Ic", "import http.client, os, ssl; \
address = '127.0.0.1', int(os.environ['RNNSERVE_PORT']); \
server = http.client.HTTPSConnection(*address, context=ssl._create_unverified_context()) \
if os.environ.get('RNNSERVE_SSL_CERTFILE') else http.client.HTTPConnection(*address); \
server.request('GET', '/readyz'); raise SystemExit(server.getresponse().status != 200)"]
ENTRYPOINT ["rnnserve"]
CMD ["serve"]
