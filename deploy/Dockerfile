# From the repository's root: docker build --file deploy/Dockerfile --tag truetally:0.1.0 .
FROM python:3.14-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/truetally \
    && /opt/truetally/bin/pip install --no-cache-dir --constraint requirements-dev.txt ".[sidecar]"

FROM python:3.14-slim
COPY --from=build /opt/truetally /opt/truetally
ENV PATH=/opt/truetally/bin:$PATH PYTHONUNBUFFERED=1
# A catalogue of your own is imported from here.
WORKDIR /app
USER 10001:10001
ENTRYPOINT ["truetally"]
CMD ["run"]
