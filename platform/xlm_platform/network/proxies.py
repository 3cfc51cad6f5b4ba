"""Keep traffic to this machine away from a proxy, which would see Ray's token and could not deliver it anyway."""

import os

_LOOPBACK = ("127.0.0.1", "localhost", "::1", "127.0.0.0/8")  # Not every client understands the range.
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy", "ws_proxy", "wss_proxy")


def bypass_proxy_on_loopback() -> dict[str, str]:
    """Add loopback to `no_proxy` if a proxy is set. Every client reads it, and child processes inherit it.

    Return the variables that were set, for processes that others start.
    """
    if not any(os.environ.get(name) or os.environ.get(name.upper()) for name in _PROXIES):
        return {}
    variables = {}
    for name, twin in [("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")]:  # Clients differ in which they prefer.
        listed = os.environ.get(name) or os.environ.get(twin, "")
        hosts = [host.strip() for host in listed.split(",") if host.strip()]
        if hosts != ["*"]:  # That means every host, and only when it stands alone.
            hosts += [host for host in _LOOPBACK if host not in hosts]
        variables[name] = ",".join(hosts)
    os.environ.update(variables)
    return variables
