services:
  compiler:
    build: {context: ., target: compiler}
    environment:
      GUIDERAIL_LINK: tcp://0.0.0.0:5570
    ports: ["127.0.0.1:8081:8081"]
    volumes: ["registry:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8081/health')"]
      interval: 10s
      start_period: 2m

  decode:
    build: {context: ., target: decode}
    environment:
      GUIDERAIL_LINK: tcp://compiler:5570
      GUIDERAIL_MODEL: ${GUIDERAIL_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["decoder:/data"]
    depends_on: [compiler]
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 10m

volumes:
  registry:
  decoder:
