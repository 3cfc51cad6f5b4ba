"""Pretrain multilingual encoders on Ray. The public functions are in `xlm_platform.api`."""
