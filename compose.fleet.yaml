# Two decoders behind a cache-aware router, each with its own compiler on the one database:
# docker compose -f compose.yaml -f compose.fleet.yaml up
x-access: &access
  GUIDERAIL_API_KEY: ${GUIDERAIL_API_KEY:?the router needs one key}
  GUIDERAIL_REGISTER_KEY: ${GUIDERAIL_REGISTER_KEY:?without it nobody could register}
  GUIDERAIL_LINK_KEY: ${GUIDERAIL_LINK_KEY:?make one with openssl rand -hex 32}
  GUIDERAIL_ALLOW_UNAUTHENTICATED: "false"

services:
  compiler:
    environment: *access

  decode:
    environment: *access
    ports: !reset []

  compiler-2:
    extends: {file: compose.yaml, service: compiler}
    environment: *access
    ports: !override ["127.0.0.1:8082:8081"]
    volumes: !override ["compiler-2:/data"]

  decode-2:
    extends: {file: compose.yaml, service: decode}
    environment:
      <<: *access
      GUIDERAIL_LINK: tcp://compiler-2:5570
    ports: !reset []
    volumes: !override ["decoder-2:/data"]
    depends_on: !override [compiler-2]

  router:
    build: {context: ., target: router}
    command: >-
      --host 0.0.0.0 --port 8000 --prometheus-host 127.0.0.1 --policy cache_aware
      --worker-urls http://decode:8000 http://decode-2:8000
      --api-key ${GUIDERAIL_API_KEY}
      --cors-allowed-origins http://127.0.0.1:8081 http://localhost:8081
      --worker-startup-check-interval 1 --health-check-interval-secs 2 --health-failure-threshold 1
      --disable-tokenizer-autoload --history-backend none --log-json --log-level warn
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      decode: {condition: service_healthy}
      decode-2: {condition: service_healthy}
    init: true
    restart: unless-stopped
    stop_grace_period: 40s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readiness')"]
      interval: 10s
      start_period: 1m

volumes:
  compiler-2:
  decoder-2:
