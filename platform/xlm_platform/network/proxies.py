"""Keep traffic to this machine away from a proxy, which would see Ray's token and could not deliver it anyway."""

import os

_LOOPBACK = ("127.0.0.1", "localhost", "::1", "127.0.0.0/8")  # Not every client understands the range.
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy", "ws_proxy", "wss_proxy")


def bypass_proxy_on_loopback() -> dict[str, str]:
    """Add loopback to `no_proxy` if a proxy is set. Every client reads it, and child processes inherit it.

    Return the variables that were set, for processes that others start.
    """
    has_proxy = any(os.environ.get(name) or os.environ.get(name.upper()) for name in _PROXIES)
    if not has_proxy:
        return {}
    lower_case = os.environ.get("no_proxy", "")
    upper_case = os.environ.get("NO_PROXY", "")
    variables = {  # Clients differ in which they prefer.
        "no_proxy": _with_loopback(lower_case or upper_case),
        "NO_PROXY": _with_loopback(upper_case or lower_case),
    }
    os.environ.update(variables)
    return variables


def _with_loopback(no_proxy: str) -> str:
    hosts = [host.strip() for host in no_proxy.split(",") if host.strip()]
    if hosts != ["*"]:  # That means every host, and only when it stands alone.
        hosts += [host for host in _LOOPBACK if host not in hosts]
    return ",".join(hosts)
