# Two replicas behind HAProxy, sharing a Valkey. With secrets.env as docs/cluster.md makes it:
#
#   docker compose -f deploy/compose.cluster.yaml --env-file deploy/secrets.env up --build
name: rnnserve-cluster

x-confined: &confined
  read_only: true
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges:true
  restart: unless-stopped
  stop_grace_period: 45s # over the replicas' shutdown_timeout and the proxy's hard-stop-after

services:
  proxy:
    <<: *confined
    image: haproxy:3.2
    environment:
      REPLICAS: replica:8000
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
      - ./haproxy.lua:/usr/local/etc/haproxy/haproxy.lua:ro
    depends_on:
      - replica

  replica:
    <<: *confined
    build: ..
    deploy:
      replicas: 2
    environment:
      RNNSERVE_ADMIN_KEY: ${RNNSERVE_ADMIN_KEY:?set it to the key that callers will send}
      RNNSERVE_STORE: redis://:${STORE_PASSWORD:?set it to a secret of letters and digits}@store
    volumes:
      - kernels:/data
    tmpfs:
      - /tmp
    depends_on:
      store:
        condition: service_healthy

  store:
    <<: *confined
    image: valkey/valkey:9.1
    user: 999:999
    command: [valkey-server, /etc/valkey/redis.conf, --requirepass, "${STORE_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${STORE_PASSWORD}
    volumes:
      - ./redis.conf:/etc/valkey/redis.conf:ro
      - store:/data
    healthcheck:
      test: [CMD, valkey-cli, -e, ping]
      interval: 2s
      start_period: 5m

volumes:
  kernels:
  store:
