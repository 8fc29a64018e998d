"""The inference API over HTTP. Each route is a thin translation to and from `frontend`."""
