"""Finding the config keys that affect training but are not applied, so that a run logs them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

# Also matches `pdrop`, `layerdrop` and `drop_path_rate`.
_DROPOUT_KEY_PATTERN = re.compile(r"drop")
_LOSS_WEIGHT_KEY_PATTERN = re.compile(r"loss_(coef|alpha|weight|scal)")
# The weight of a router's balance loss, which is applied.
BALANCE_WEIGHT_KEYS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


def is_dropout_rate(key: str, value: object) -> bool:
    return type(value) in (int, float) and bool(_DROPOUT_KEY_PATTERN.search(key))


def _is_ignored_loss_weight(key: str) -> bool:
    return key not in BALANCE_WEIGHT_KEYS and bool(_LOSS_WEIGHT_KEY_PATTERN.search(key))


def find_ignored_rates(config: Mapping[str, Any]) -> Iterator[str]:
    """Yield `key = value` for each dropout rate and extra loss weight that is not zero."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from (f"{key}.{entry}" for entry in find_ignored_rates(value))
        elif value and (is_dropout_rate(str(key), value) or _is_ignored_loss_weight(str(key))):
            yield f"{key} = {value}"
