# An image that runs `drillyard serve`, here or as a Hugging Face Space. See docs/serving.md.
FROM python:3.11-slim

# Serving needs no torch, so only these of Drillyard's dependencies are installed.
ARG SERVING="docstring-parser fastapi httpx jsonschema pydantic rich sqlglot tomli-w typer uvicorn websockets"
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/app/constraints.txt PYTHONUNBUFFERED=1

# A Space runs as user 1000.
RUN useradd --create-home --uid 1000 player
WORKDIR /app
COPY constraints.txt requirements*.txt ./
RUN pip install $SERVING && if [ -f requirements.txt ]; then pip install --requirement requirements.txt; fi
COPY --chown=player . .
RUN pip install --no-deps .
USER player

# What follows `drillyard serve`, such as "wordle -e guesses=8" or "shop.py:Shop".
ENV SERVE=ops
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
CMD ["sh", "-c", "exec drillyard serve --host 0.0.0.0 --port 8000 $SERVE"]
