"""Pretrain multilingual encoders on Ray. The public functions are in `xlm_platform.api`."""

from xlm_platform.network.proxies import bypass_proxy_on_loopback

bypass_proxy_on_loopback()  # Here, so that it also reaches a Ray that the caller starts.
