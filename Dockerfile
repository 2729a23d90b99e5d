FROM python:3.13-slim AS build
COPY . /src
RUN python -m venv /opt/postbus \
    && /opt/postbus/bin/pip install --no-cache-dir -c /src/constraints.txt '/src[server]'

FROM python:3.13-slim
COPY --from=build /opt/postbus /opt/postbus
# Modules that are mounted or copied into /app can be named in `postbus worker MODULE:BUS`.
ENV PATH=/opt/postbus/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1
RUN useradd --create-home --uid 10001 postbus
WORKDIR /app
USER 10001
ENTRYPOINT ["postbus"]
CMD ["--help"]
