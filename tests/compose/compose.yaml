# A proxy, an application and its store. Only the application is on both networks.
services:
  proxy:
    image: localhost/box
    runtime: ${RUNTIME}
    command: [nc, -ll, -p, "80", -e, nc, app, "80"]
    ports: ["127.0.0.1:8090:80"]
    networks: [front]
    depends_on:
      app: {condition: service_healthy}
  app:
    image: localhost/box
    runtime: ${RUNTIME}
    command: [sh, -ec, "wget -O /srv/www/index.html store:9000; exec nginx"]
    healthcheck: {test: [CMD, wget, -qO-, 127.0.0.1], interval: 1s, retries: 100}
    networks: [front, back]
    depends_on:
      store: {condition: service_healthy}
  store:
    image: localhost/box
    runtime: ${RUNTIME}
    command: [sh, -ec, "echo from the store >/data/index.html; exec httpd -f -p 9000 -h /data"]
    healthcheck: {test: [CMD, wget, -qO-, "127.0.0.1:9000"], interval: 1s, retries: 100}
    volumes: ["data:/data"]
    networks: [back]

networks:
  front:
  back: {internal: true}

volumes:
  data:
