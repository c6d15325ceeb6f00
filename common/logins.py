"""Passwords and signatures in addresses. `parse` takes them out of the settings, so no run stores or shows one.

They are kept in the environment, where the processes that this one starts find them too.
"""

import json
import os
import re

_VARIABLE = "PLAINLOOP_LOGINS"
# A web address may have a token in the user's place. Elsewhere a name alone is no secret, and may be a container's.
_LOGIN = re.compile(r"(?i)(https?://|[a-z][a-z0-9+.-]+://(?=[^/@\s]*:[^/\s]*@))([^/\s]*@)")
_QUERY = re.compile(r"""(?i)(https?://[^\s?'"]*)(\?[^\s?='"]+=[^\s'"]*)""")  # a signed address has its secret there


def without_login(text: str) -> str:
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\1", text))


def take_login(text: str) -> str:
    """If `text` is an address with a login, keep that for `with_login`, and return the rest."""
    login, query = _LOGIN.match(text), _QUERY.match(text)
    if not (login or query):
        return text
    address = without_login(text)
    os.environ[_VARIABLE] = json.dumps(_logins() | {address: [login[2] if login else "", query[2] if query else ""]})
    return address


def with_login(address: str) -> str:
    """With the login that was given for its server or, of several, for the most similar address there."""
    logins = {given: login for given, login in _logins().items() if _server(given) == _server(address)}
    if not logins:
        return address
    nearest = max(reversed(logins), key=lambda given: len(os.path.commonprefix([given, address])))  # noqa: RUF071
    login, query = logins[nearest]
    return address.replace("://", f"://{login}", 1) + query


def _server(address: str) -> list[str]:
    return address.split("/")[:3]


def _logins() -> dict[str, list[str]]:
    return json.loads(os.environ.get(_VARIABLE, "{}"))
