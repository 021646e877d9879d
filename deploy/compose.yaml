# One server with its data on a volume:
#
#   RNNSERVE_ADMIN_KEY=$(openssl rand -hex 32) docker compose -f deploy/compose.yaml up --build
name: rnnserve

services:
  rnnserve:
    build: ..
    environment:
      RNNSERVE_ADMIN_KEY: ${RNNSERVE_ADMIN_KEY:?set it to the key that callers will send}
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - data:/data
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    restart: unless-stopped
    stop_grace_period: 45s # over shutdown_timeout

volumes:
  data:
