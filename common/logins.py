"""Passwords in addresses. `parse` takes them out of the settings, so nothing that a run stores or shows can hold one.

They are kept in the environment, where the processes that this one starts find them too.
"""

import json
import os
import re

_VARIABLE = "PLAINLOOP_LOGINS"
# A web address may have a token in the user's place. Elsewhere a name alone is no secret, and may be a container's.
_LOGIN = re.compile(r"(?i)(https?://|[a-z][a-z0-9+.-]+://(?=[^/@\s]*:[^/\s]*@))([^/\s]*@)")


def without_login(text: str) -> str:
    return _LOGIN.sub(r"\1", text)


def take_login(text: str) -> str:
    """If `text` is an address with a login, keep that for `with_login`, and return the rest."""
    found = _LOGIN.match(text)
    if not found:
        return text
    address = found[1] + text[found.end() :]
    os.environ[_VARIABLE] = json.dumps(_logins() | {address: found[2]})
    return address


def with_login(address: str) -> str:
    """With the login that was given for its server or, of several, for the most similar address there."""
    logins = {given: login for given, login in _logins().items() if _server(given) == _server(address)}
    if not logins:
        return address
    nearest = max(reversed(logins), key=lambda given: len(os.path.commonprefix([given, address])))  # noqa: RUF071
    return address.replace("://", f"://{logins[nearest]}", 1)


def _server(address: str) -> list[str]:
    return address.split("/")[:3]


def _logins() -> dict[str, str]:
    return json.loads(os.environ.get(_VARIABLE, "{}"))
