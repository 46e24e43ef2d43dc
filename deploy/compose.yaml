# For one machine. MongoDB has no password here, so its port stays on loopback.
#   export TRUETALLY_JWT_SECRET=$(openssl rand -hex 32)
#   docker compose --file deploy/compose.yaml up --build
name: truetally

x-truetally: &truetally
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment: &environment
    TRUETALLY_URI: mongodb://mongo:27017/truetally?replicaSet=rs0
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-daemon: &daemon
  <<: *truetally
  restart: unless-stopped
  depends_on:
    init:
      condition: service_completed_successfully

services:
  mongo:
    image: mongo:8.0
    command: [--replSet, rs0, --bind_ip_all]
    restart: unless-stopped
    # From the host: mongodb://127.0.0.1:27017/truetally?directConnection=true
    ports: ["127.0.0.1:27017:27017"]
    volumes: ["mongo:/data/db"]
    healthcheck:
      # Forms the replica set the first time, and passes once this member is primary.
      test:
        - CMD
        - mongosh
        - --quiet
        - --eval
        - >-
          try { rs.status() }
          catch { rs.initiate({_id: "rs0", members: [{_id: 0, host: "mongo:27017"}]}) };
          quit(db.hello().isWritablePrimary ? 0 : 1)
      interval: 5s
      timeout: 10s
      retries: 24

  init:
    <<: *truetally
    command: [init]
    depends_on:
      mongo:
        condition: service_healthy

  # One holds the lease and the other stands by.
  projector:
    <<: *daemon
    command: [run, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
    deploy:
      replicas: 2
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 10s

  sidecar:
    <<: *daemon
    command: [serve, --host, 0.0.0.0, --port, "8080", --workers, "2"]
    environment:
      <<: *environment
      TRUETALLY_JWT_SECRET: ${TRUETALLY_JWT_SECRET:?Set it to the key that signs your tokens}
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 10s

volumes:
  mongo:
