"""Derives the URL of a scratch database from that of its server."""

from urllib.parse import parse_qsl, quote, urlencode, urlsplit


def changed_url(url: str, *, database: str | None = None, **settings: str) -> str:
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query)) | settings
    if database:  # for libpq, a name in the query outranks the path
        query = {name: value for name, value in query.items() if name not in ("dbname", "database")}
    path = f"/{database}" if database else parts.path
    return f"postgresql://{parts.netloc}{path}?{urlencode(query, quote_via=quote)}"
