# From the repository's root: docker build -f deploy/Dockerfile -t cellflow .
#   docker run --rm -u "$(id -u)" -v "$PWD:/data" cellflow run slides --out results
FROM python:3.14-slim
COPY pyproject.toml README.md /src/
COPY cellflow /src/cellflow
RUN pip install --no-cache-dir /src && rm -r /src
USER 1000
WORKDIR /data
ENTRYPOINT ["cellflow"]
