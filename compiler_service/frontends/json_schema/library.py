"""Resolves references among documents. Two versions of a subject often have one `$id`, and each sees its own."""

from collections import Counter
from collections.abc import Mapping
from functools import reduce
from typing import Any, cast
from urllib.parse import urldefrag, urljoin

import attrs
from referencing import Registry, Resource

MALFORMED = (AttributeError, TypeError, ValueError)  # What `referencing` raises on a document that is no schema.


class Library:
    """The documents of one compile, each with a view in which its own ids win over the others'.

    `resources` are by the URI under which each was handed in. The root's is empty.
    """

    def __init__(self, resources: Mapping[str, Resource[Any]]) -> None:
        self._resources = resources
        self._own = {uri: _crawled(uri, resource) for uri, resource in resources.items()}
        claims = Counter(address for own in self._own.values() for address in own)
        self.contested = [address for address, count in claims.items() if count > 1]
        everything = Registry[Any]().combine(*self._own.values())
        self._common = reduce(Registry.remove, self.contested, everything).combine(_unsearched(resources))
        self._views: dict[str, Registry[Any]] = {}

    def root_resolver(self) -> Any:
        return self._view("").resolver(base_of("", self._resources[""]))

    def enter(self, uri: str, found: Any) -> Any:
        """Return the resolver for what a look-up has `found` in the document at `uri`."""
        resource = self._resources[uri]
        base = {"base_uri": base_of(uri, resource)} if found.contents is resource.contents else {}
        return attrs.evolve(found.resolver, registry=self._view(uri), **base)  # A new one would lose the dynamic scope.

    def _view(self, uri: str) -> Registry[Any]:
        if uri not in self._views:
            self._views[uri] = self._common.combine(self._own[uri])
        return self._views[uri]


def base_of(uri: str, resource: Resource[Any]) -> str:
    """Return the URI that the references at a document's top are relative to."""
    try:
        return urldefrag(urljoin(uri, resource.id() or "")).url
    except MALFORMED:
        return uri


def _unsearched(resources: Mapping[str, Resource[Any]]) -> Registry[Any]:
    """Make a registry that, unlike one from `with_resources`, never goes on to register the resources' ids."""
    return Registry(resources=dict(resources))  # type: ignore[call-arg]


def _crawled(uri: str, resource: Resource[Any]) -> Registry[Any]:
    whole = _unsearched({uri: resource, base_of(uri, resource): resource})
    try:
        return cast(Registry[Any], whole.with_resource(uri, resource).crawl())
    except MALFORMED:  # Its inner ids and anchors then name nothing.
        return whole
