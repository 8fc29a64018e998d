# PostgreSQL, the compiler and a decoder on a CPU. docs/deployment.md lists the variables.
x-access: &access
  GUIDERAIL_API_KEY: ${GUIDERAIL_API_KEY:-}
  GUIDERAIL_REGISTER_KEY: ${GUIDERAIL_REGISTER_KEY:-}
  GUIDERAIL_LINK_KEY: ${GUIDERAIL_LINK_KEY:-}
  # A container must listen on its network. Only the ports below leave that, and only for this machine's loopback.
  GUIDERAIL_ALLOW_UNAUTHENTICATED: "true"

x-service: &service
  init: true
  restart: unless-stopped
  stop_grace_period: 40s  # Requests drain for up to 30.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    image: postgres:17
    user: postgres
    environment:
      POSTGRES_USER: guiderail
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-guiderail}
    volumes: ["registry:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, guiderail]
      interval: 3s
      start_period: 1m

  compiler:
    <<: *service
    build: {context: ., target: compiler}
    environment:
      <<: *access
      GUIDERAIL_DATABASE_URL: postgresql://guiderail@postgres:5432/guiderail
      PGPASSWORD: ${POSTGRES_PASSWORD:-guiderail}
      GUIDERAIL_LINK: tcp://0.0.0.0:5570
      GUIDERAIL_INFERENCE_URL: http://127.0.0.1:8000
    ports: ["127.0.0.1:8081:8081"]
    volumes: ["compiler:/data"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8081/health')"]
      interval: 10s
      start_period: 2m

  decode:
    <<: *service
    build: {context: ., target: decode, args: [TORCH_INDEX_URL]}
    environment:
      <<: *access
      GUIDERAIL_LINK: tcp://compiler:5570
      GUIDERAIL_MODEL: ${GUIDERAIL_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      GUIDERAIL_ALLOWED_ORIGINS: http://127.0.0.1:8081 http://localhost:8081
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["decoder:/data"]
    depends_on: [compiler]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 10m

volumes:
  registry:
  compiler:
  decoder:
