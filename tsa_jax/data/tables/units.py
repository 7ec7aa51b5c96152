"""The units that a table's numbers may carry, and the factors between them."""

from typing import NamedTuple

PLAIN = "plain number"
CURRENCY = r"[$€£¥₹₩₽]|[ACR]\$|US\$|USD|EUR|GBP|JPY|CHF|CAD|AUD|CNY|INR"
_SYMBOLS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "INR": "₹"}


class Unit(NamedTuple):
    """Units of one `quantity` convert into each other, by the ratio of their sizes."""

    quantity: str
    size: float = 1.0


def _prefixed(unit: str, prefixes: str) -> dict[str, float]:
    sizes = {"n": 1e-9, "μ": 1e-6, "m": 1e-3, "c": 1e-2, "d": 0.1, "h": 100.0}
    sizes |= {"k": 1e3, "M": 1e6, "G": 1e9}
    return {unit: 1.0} | {prefix + unit: sizes[prefix] for prefix in prefixes}


# Names that mean different sizes in different places, such as tons and gallons, are left out.
_SIZES = {
    PLAIN: {"": 1.0, "k": 1e3, "thousand": 1e3, "M": 1e6, "mn": 1e6, "Mio": 1e6, "million": 1e6}
    | {"B": 1e9, "bn": 1e9, "Mrd": 1e9, "billion": 1e9},
    "mass": _prefixed("g", "nμmk")
    | {"gram": 1.0, "tonne": 1e6, "lb": 453.59237, "lbs": 453.59237, "oz": 28.349523125},
    "length": _prefixed("m", "nμmck") | {"in": 0.0254, "ft": 0.3048, "mi": 1609.344},
    "volume": _prefixed("l", "μmcd") | {"mL": 1e-3},
    "time": _prefixed("s", "nμm")
    | {"sec": 1.0, "second": 1.0, "min": 60.0, "minute": 60.0, "h": 3600.0, "hr": 3600.0}
    | {"hrs": 3600.0, "hour": 3600.0, "day": 86400.0, "week": 604800.0},
    "power": _prefixed("W", "μmkMG"),
    "energy": _prefixed("J", "mkMG")
    | {name: 3600 * size for name, size in _prefixed("Wh", "mkMG").items()},
    "voltage": _prefixed("V", "μmk"),
    "current": _prefixed("A", "μm"),
    "frequency": _prefixed("Hz", "kMG"),
    "pressure": _prefixed("Pa", "hkM") | {"bar": 1e5, "mbar": 100.0},
}


def _key(name: str) -> str:
    """Normalizes a unit's spelling. Case is kept where m could be milli or mega."""
    name = name.removesuffix(".")
    if len(name) > 3:
        return name.lower().removesuffix("s")
    return name if name.startswith(("m", "M")) else name.lower()


_KNOWN = {
    _key(name): Unit(quantity, size)
    for quantity, sizes in _SIZES.items()
    for name, size in sizes.items()
}


def unit_named(name: str) -> Unit:
    """Looks up a unit. An unknown one is a quantity of its own, and converts into no other."""
    return _KNOWN.get(_key(name)) or Unit(_key(_SYMBOLS.get(name, name)))


def is_known(name: str) -> bool:
    """Whether the unit is in the list."""
    return _key(name) in _KNOWN


def multiplier_of_money(name: str) -> float | None:
    """What the suffix of an amount such as $1.5m stands for, or None if it is no multiplier."""
    unit = unit_named("M" if name in ("m", "MM") else name)
    return unit.size if unit.quantity == PLAIN else None
